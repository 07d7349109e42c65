"""Times a whole run of one step of examples/finetune, with the driver's cache empty and full."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from measurements import save
from timer import measured

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("model", type=Path, help="a folder with SmolLM2-135M")
    parser.add_argument("data", type=Path, help="a text")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    command = [arguments.finetune.resolve(), "--model", arguments.model, "--data", arguments.data]

    records = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "CUDA_CACHE_PATH": cache}
            for name in ("cold", "warm"):
                start = time.perf_counter()
                subprocess.run(
                    [*command, "--steps=1"], check=True, capture_output=True, env=environment
                )
                ms = 1e3 * (time.perf_counter() - start)
                records.append(measured("smollm2-135m", "fused", name, ms))
    save(records, arguments.output)


if __name__ == "__main__":
    main()
