"""Measures the time and memory of examples/finetune under the flags that save memory."""

import argparse
import json
import tempfile
from pathlib import Path

from measurements import Record, save
from memory_peers import run_qlora, write_checkpoint
from step_peers import run_peer
from step_workloads import Workload, run_finetune

SMALL, LARGE = "llama-3.2-1b", "llama-3.1-8b"
LORA, CHECKPOINTING = "--lora=16", "--checkpointing"
# Each has its flags, and the checkpoint that it starts from, if any.
METHODS: dict[str, tuple[list[str], str | None]] = {
    "whole": ([], None),
    "whole checkpointing": ([CHECKPOINTING], None),
    "whole bf16": (["--optimizer-state=bf16"], None),
    "whole 8bit": (["--optimizer-state=8bit", CHECKPOINTING], None),
    "lora": ([LORA, CHECKPOINTING], "bf16"),
    "qlora": ([LORA, CHECKPOINTING, "--quantize=nf4"], "bf16"),
    "qlora checkpointing": ([LORA, CHECKPOINTING], "nf4"),
    "qlora offload": ([LORA, "--offload"], "nf4"),
}
RUNS = [
    *((Workload(SMALL, 16, 1024, steps=10), by) for by in ("whole", "whole bf16")),
    *((Workload(SMALL, 2, 2048, steps=10), by) for by in ("whole", "whole 8bit", "lora", "qlora")),
    *(
        (Workload(LARGE, 2, 2048, steps=5), by)
        for by in ("whole checkpointing", "whole 8bit", "lora", "qlora")
    ),
]

# With -1 steps there are two in all, of which the second has the optimizer's state.
RUNS += [(Workload(LARGE, 1, tokens, steps=-1), "qlora offload") for tokens in (4096, 6144)]
LONG_RUNS = [
    (Workload(LARGE, 1, 3072, steps=-1), "qlora offload"),
    *((Workload(LARGE, 1, 16384, steps=1), by) for by in ("qlora checkpointing", "qlora offload")),
    *((Workload(LARGE, 1, tokens, steps=-1), "qlora offload") for tokens in (64000, 122880)),
    (Workload("llama-3.1-8b-4-windowed-layers", 1, 524288, steps=-1), "qlora offload"),
]


def run(program: Path, workload: Workload, by: str, folder: Path) -> Record:
    flags, kind = METHODS[by]
    start = folder / f"{workload.shape}-{kind}"
    if kind and not start.exists():
        write_checkpoint(workload.config, start, in_nf4=kind == "nf4")
    return run_finetune(
        program, workload, by, flags=["--clip=0", *flags], start=start if kind else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--long", action="store_true", help="the longest sequences, without peers")
    arguments = parser.parse_args()

    records = []
    with tempfile.TemporaryDirectory() as folder:
        for workload, by in LONG_RUNS if arguments.long else RUNS:
            records.append(run(arguments.finetune, workload, by, Path(folder)))
            print(json.dumps(records[-1]), flush=True)
    if not arguments.long:
        # The peers come last, since the driver would count what this process holds on the GPU.
        records.append(run_qlora(Workload(LARGE, 2, 2048, steps=5)))
        records.append(run_peer(Workload(SMALL, 16, 1024, steps=10), "liger"))
    save(records, arguments.output)


if __name__ == "__main__":
    main()
