"""Trains a small model from scratch with each recipe at its best learning rate."""

import argparse
import math
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from curve_runs import Run
from measurements import record, save
from step_workloads import SHAPES
from timer import device_name

VALIDATION_BATCHES = 8
# Each has whether Muon is used, the format of the gradients in FP8, and the state's precision.
RECIPES = {
    "fused": (False, None, "f32"),
    "fp8": (False, "e4m3", "f32"),
    "fp8 e5m2": (False, "e5m2", "f32"),
    "state bf16": (False, None, "bf16"),
    "state 8bit": (False, None, "8bit"),
    "muon": (True, None, "f32"),
    "muon fp8": (True, "e4m3", "f32"),
}
PEERS = {
    "compile": (False, None, "f32"),
    "torchao": (False, "e5m2", "f32"),
    "compile muon": (True, None, "f32"),
    "torchao muon": (True, "e5m2", "f32"),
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


def best_rate(last_loss: Callable[[float], float], first: float) -> float:
    """Doubles and halves the learning rate, until the best one has two worse neighbours."""
    losses: dict[float, float] = {}
    best = first
    while untried := [lr for lr in (best, 2 * best, best / 2) if lr not in losses]:
        loss = last_loss(untried[0])
        losses[untried[0]] = loss if math.isfinite(loss) else math.inf
        best = min(losses, key=losses.__getitem__)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("text", type=Path, help="its ASCII bytes are the tokens")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=[*RECIPES, *PEERS], default=[*RECIPES, *PEERS])
    parser.add_argument("--rate", type=float, default=1e-3, help="where each search starts")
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

        def last_loss(by: str, lr: float) -> float:
            run = Run(*common, lr, *(RECIPES | PEERS)[by])
            ms, losses = run.in_pytorch() if by in PEERS else run.in_finetune(arguments.finetune)
            print(f"{by:14} lr {lr:<8} {ms:8.2f} ms a step, loss {losses[-1][1]:.4f}", flush=True)
            facts = {"lr": lr, "losses": [(step, round(loss, 5)) for step, loss in losses]}
            device = device_name(arguments.device == "cuda")
            records.append(record(device, workload, by, "step", ms) | facts)
            save(records, arguments.output)
            return losses[-1][1]

        # Each side tunes each optimizer once, and its other recipes take that rate.
        rates: dict[tuple[bool, bool], float] = {}
        for by in arguments.only:
            key = (by in PEERS, (RECIPES | PEERS)[by][0])
            if key in rates:
                last_loss(by, rates[key])
            else:
                rates[key] = best_rate(partial(last_loss, by), arguments.rate)


if __name__ == "__main__":
    main()
