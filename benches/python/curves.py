"""Trains a small model from scratch with each recipe and learning rate, and records its losses."""

import argparse
import random
import tempfile
from pathlib import Path

from curve_runs import Run
from measurements import record, save
from step_workloads import SHAPES
from timer import device_name

VALIDATION_BATCHES = 8
# Each has whether Muon is used, and the format of the gradients in FP8.
RECIPES = {
    "fused": (False, None),
    "fp8": (False, "e4m3"),
    "fp8 e5m2": (False, "e5m2"),
    "muon": (True, None),
    "muon fp8": (True, "e4m3"),
}
PEERS = {
    "compile": (False, None),
    "torchao": (False, "e5m2"),
    "compile muon": (True, None),
    "torchao muon": (True, "e5m2"),
}


def split(text: Path, folder: Path, steps: int, tokens: int) -> None:
    """Shuffles the paragraphs, and cuts whole batches. A line end is the last target."""
    paragraphs = text.read_text(encoding="ascii", errors="ignore").split("\n\n")
    random.Random(0).shuffle(paragraphs)
    whole, held_out = "\n\n".join(paragraphs), VALIDATION_BATCHES * tokens
    if len(whole) < held_out + steps * tokens:
        raise ValueError(f"{text} has {len(whole)} bytes, and needs {held_out + steps * tokens}")
    (folder / "validation.txt").write_text(whole[:held_out] + "\n")
    (folder / "training.txt").write_text(whole[held_out:][: steps * tokens] + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("text", type=Path, help="its ASCII bytes are the tokens")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=[*RECIPES, *PEERS], default=[*RECIPES, *PEERS])
    parser.add_argument("--rates", nargs="+", type=float, default=[2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3])
    parser.add_argument("--config", type=Path, default=SHAPES / "bytes-50m.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--sequence", type=int, default=512)
    arguments = parser.parse_args()

    steps, batch, sequence = arguments.steps, arguments.batch, arguments.sequence
    workload, records = f"{arguments.config.stem} {batch}x{sequence}", []
    with tempfile.TemporaryDirectory() as folder:
        split(arguments.text, Path(folder), steps, batch * sequence)
        common = (arguments.config, Path(folder), arguments.device, steps, batch, sequence)
        for by in arguments.only:
            for lr in arguments.rates:
                run = Run(*common, lr, *(RECIPES | PEERS)[by])
                ms, losses = (
                    run.in_pytorch() if by in PEERS else run.in_finetune(arguments.finetune)
                )
                print(
                    f"{by:14} lr {lr:<8} {ms:8.2f} ms a step, loss {losses[-1][1]:.4f}", flush=True
                )
                facts = {"lr": lr, "losses": [(step, round(loss, 5)) for step, loss in losses]}
                device = device_name(arguments.device == "cuda")
                records.append(record(device, workload, by, "step", ms) | facts)
                save(records, arguments.output)


if __name__ == "__main__":
    main()
