"""Trains with finetune and with transformers, and fails unless they agree.

It compares every gradient, each step's loss, and the validation loss of what finetune saved.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from reference import Run, loss
from safetensors.torch import load_file

# Relative, and in norm for a gradient.
MOST_ERROR = {"f32": 1e-4, "bf16": 1e-2}
# In bf16, a gradient's error over that of transformers' own.
MOST_RATIO = 1.5


def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    got, expected = got.cpu().double(), expected.cpu().double()
    error = (got - expected).norm()
    return float(error / expected.norm()) if error != 0 else 0.0


def largest_gap(losses: list[float], expected: list[float]) -> float:
    return max(abs(got / exact - 1) for got, exact in zip(losses, expected, strict=True))


class Comparison:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        given = vars(arguments)
        self.run = Run(**{name: given[name] for name in Run.__dataclass_fields__})
        self.program, self.dtype, self.folder = arguments.finetune, arguments.dtype, folder
        self.lora = [f"--lora={arguments.lora}"] if arguments.lora else []
        self.figures: dict[str, Any] = {}
        self.has_failed = False

    def finetune(self, model: str | Path, *flags: str) -> Any:
        report = self.folder / "report.json"
        flags += (f"--model={model}", f"--dtype={self.dtype}", f"--report={report}", *self.lora)
        subprocess.run([self.program.resolve(), *self.run.flags(), *flags], check=True)
        return json.loads(report.read_text())

    def note(self, name: str, value: float, most: float | None = None) -> None:
        verdict = "" if most is None else f"  {'ok' if value <= most else 'FAILED'}: at most {most}"
        print(f"{name}: {value:.3g}{verdict}", flush=True)
        self.figures[name] = value
        self.has_failed |= "FAILED" in verdict

    def compare_gradients(self, when: str, model: str | Path, loaded: str | Path) -> None:
        file = self.folder / "gradients.safetensors"
        (got_loss,) = self.finetune(model, "--until=1", "--sample=0", f"--gradients={file}")[
            "losses"
        ]
        got = load_file(file)
        exact_loss, exact = self.run.gradients(self.run.load(loaded, torch.float32))
        if got.keys() != exact.keys():
            sys.exit(f"only one side has a gradient for {sorted(got.keys() ^ exact.keys())}")
        self.note(f"loss {when}", largest_gap([got_loss], [exact_loss]), MOST_ERROR[self.dtype])
        # Unlike Python's max, PyTorch's keeps a NaN.
        errors = torch.tensor([distance(got[name], exact[name]) for name in exact])
        most = MOST_ERROR["f32"] if self.dtype == "f32" else None
        self.note(f"worst gradient {when}", errors.max().item(), most)
        dtype = torch.bfloat16 if self.dtype == "bf16" else torch.float32
        theirs = self.run.gradients(self.run.load(loaded, dtype), torch.float32)[1]
        usual = torch.tensor([distance(theirs[name], exact[name]) for name in exact])
        self.note(f"transformers' worst gradient {when}", usual.max().item())
        if self.dtype == "bf16":
            ratios = errors[errors != 0] / usual[errors != 0]
            self.note(f"median ratio {when}", ratios.median().item())
            self.note(f"worst ratio {when}", ratios.max().item(), MOST_RATIO)

    def compare_all(self) -> None:
        run, most, saved = self.run, MOST_ERROR[self.dtype], self.folder / "saved"
        start: str | Path = run.model
        if self.lora:
            start = self.folder / "untrained adapter"
            self.finetune(run.model, "--until=0", "--sample=0", f"--output={start}")
        self.compare_gradients("at the start", run.model, start)

        report = self.finetune(run.model, f"--output={saved}")
        curves = {"finetune": report["losses"]}
        curves["f32"] = run.train(run.load(start, torch.float32))
        if self.dtype == "bf16":
            curves["bf16"] = run.train(run.load(start, torch.bfloat16))
            self.note("worst step against f32", largest_gap(curves["finetune"], curves["f32"]))
            self.note("transformers' worst step", largest_gap(curves["bf16"], curves["f32"]))
        self.note("worst step", largest_gap(curves["finetune"], curves[self.dtype]), most)

        (_, before), (_, after) = report["validation_losses"]
        with torch.no_grad():
            reloaded = loss(run.load(saved, torch.float32), run.validation).item()
        self.note("validation loss before", before)
        self.note("validation loss after", after, before)
        self.note("validation loss of what was saved", largest_gap([after], [reloaded]), most)
        if not self.lora:
            self.compare_gradients("after training", saved, saved)
        self.figures["curves"] = curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("data", type=Path, help="a text, or conversations with --eval-data")
    parser.add_argument(
        "--eval-data", type=Path, help='JSON Lines with "messages", as data then is'
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--sequence", type=int, default=128)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--record", type=Path, help="a JSON file for the figures and curves")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(arguments, Path(folder))
        comparison.compare_all()
    if arguments.record:
        arguments.record.write_text(json.dumps(comparison.figures) + "\n")
    sys.exit(comparison.has_failed)


if __name__ == "__main__":
    main()
