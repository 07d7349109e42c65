"""Simulates FP8 recipes in f32, and measures their error in a pretrained model's gradients."""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

import torch
from measurements import record, save
from timer import device_name
from transformers import AutoModelForCausalLM, AutoTokenizer

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
BATCH, SEQUENCE = 4, 512


def rounded(matrix: torch.Tensor, format_name: str, by_lines: bool) -> torch.Tensor:
    """Under a power of two for the whole, or for each line along the last axis."""
    dtype, sizes = FORMATS[format_name], matrix.abs()
    largest = sizes.amax(-1, keepdim=True) if by_lines else sizes.max()
    scale = (largest.clamp(min=1e-30) / torch.finfo(dtype).max).log2().ceil().exp2()
    return (matrix / scale).to(dtype).float() * scale


class Linear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, gradients: str, by_lines: bool) -> Any:
        context.save_for_backward(x, weight)
        context.recipe = gradients, by_lines
        return rounded(x, "e4m3", by_lines) @ rounded(weight, "e4m3", by_lines).T

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        (x, weight), (gradients, by_lines) = context.saved_tensors, context.recipe
        dx = rounded(dy, gradients, by_lines) @ rounded(weight.T, "e4m3", by_lines).T
        dy, x = dy.flatten(0, 1).T, x.flatten(0, 1).T
        return dx, rounded(dy, gradients, by_lines) @ rounded(x, "e4m3", by_lines).T, None, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    text = arguments.text.read_text(errors="ignore")[: 50 * BATCH * SEQUENCE]
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    tokens = torch.tensor(ids[: BATCH * SEQUENCE]).view(BATCH, SEQUENCE)
    layers = [m for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)]

    def passes() -> tuple[float, tuple[torch.Tensor, ...]]:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return loss.item(), torch.autograd.grad(loss, [layer.weight for layer in layers])

    (exact_loss, exact), records = passes(), []
    for recipe in [(name, by_lines) for by_lines in (False, True) for name in FORMATS]:
        for layer in layers:
            layer.forward = lambda x, own=layer.weight, r=recipe: Linear.apply(x, own, *r)
        loss, gradients = passes()
        errors = [((g - e).norm() / e.norm()).item() for g, e in zip(gradients, exact, strict=True)]
        facts = {"loss": loss / exact_loss - 1, "median": median(errors), "worst": max(errors)}
        by = f"{recipe[0]} by {'rows' if recipe[1] else 'tensor'}"
        records.append(record(device_name(False), arguments.model, by, "error", 0) | facts)
        print(records[-1], flush=True)
    save(records, arguments.output)


if __name__ == "__main__":
    main()
