"""The tables and the plot of FP8 and Muon."""

import re
from collections.abc import Container
from itertools import pairwise
from pathlib import Path

from matplotlib import pyplot
from measurements import Record, matching
from step_report import part_of
from tables import distinct, load, number, table, times

WORKLOADS = {
    "llama-3.2-1b 16x1024": "Llama-3.2-1B, 16 x 1024",
    "llama-3.1-8b-8-layers 16x1024": "8 layers of Llama-3.1-8B, 16 x 1024",
    "llama-3.1-8b-8-layers 2x2048": "The same, 2 x 2048",
}
RECIPES = {
    "fused": "candle-fused",
    "fp8": "candle-fused, `--fp8`",
    "fp8 e5m2": "candle-fused, `--fp8 --fp8-gradients e5m2`",
    "state bf16": "candle-fused, `--optimizer-state bf16`",
    "state 8bit": "candle-fused, `--optimizer-state 8bit`",
    "muon": "candle-fused, `--optimizer muon`",
    "muon fp8": "candle-fused, `--optimizer muon --fp8`",
    "compile": "PyTorch, compiled",
    "torchao": "PyTorch, compiled, with torchao's FP8",
    "compile muon": "PyTorch, compiled, with Muon",
    "torchao muon": "PyTorch, compiled, with Muon and FP8",
}
# A kernel belongs to the first part whose pattern its name starts with.
PARTS = {
    "The layers' products in FP8": "nvjet_sm90_[qr][qr]",
    "The gate with its conversions": "fp8_.*(silu|gelu)",
    "Other conversions": "fp8_",
    "Muon's products": "nvjet_sm90_hsh|symmetric_",
    "The optimizer's own kernels": "muon_|update|decide",
}
OTHERS = {
    "Products by cuBLASLt": "Products in bf16, with the LM head",
    "Products with the gate": "Products in bf16, with the LM head",
    "Logits and the loss": "Products in bf16, with the LM head",
    "Attention": "Attention",
}
REST = "The rest"
# Every recipe reaches the first loss, and only Muon the second.
GOALS = (0.92, 0.85)
STATES = ("state bf16", "state 8bit")


def steps_table(records: list[Record]) -> str:
    def cell(by: str, workload: str) -> str:
        found = matching(records, by=by, workload=workload)
        return "".join(f"{number(r['ms'])} / {number(r['peak_bytes'] / 1e9)}" for r in found)

    present = (by for by in RECIPES if by in distinct(records, "by"))
    rows = ([RECIPES[by], *(cell(by, name) for name in WORKLOADS)] for by in present)
    return table(["", *WORKLOADS.values()], rows)


def profile_table(records: list[Record]) -> str:
    columns = {"fused": "bf16", "fp8": "`--fp8`", "muon": "`--optimizer muon`"}

    def part(kernel: str) -> str:
        own = (part for part, pattern in PARTS.items() if re.match(pattern, kernel))
        return next(own, OTHERS.get(part_of(kernel), REST))

    def cell(by: str, name: str) -> str:
        kernels = matching(records, workload=next(iter(WORKLOADS)), by=by)
        ms = sum(r["ms"] for r in kernels if part(r["pass"]) == name)
        return f"{ms:.1f}" if ms else ""

    names = [*dict.fromkeys(OTHERS.values()), *PARTS, REST]
    return table(
        ["Part", *columns.values()], ([name, *(cell(by, name) for by in columns)] for name in names)
    )


def layers_table(records: list[Record]) -> str:
    ms = times(records)

    def row(workload: str) -> list[str]:
        plain, fp8 = (ms[workload, by, "graph"] for by in ("bf16", "fp8"))
        kind, shape = workload.split()
        return [
            f"`{kind.split('/')[0]}`",
            shape.replace("x", ", "),
            number(plain),
            number(fp8),
            f"{plain / fp8:.2f}x",
        ]

    plain, fp8 = (r["ms"] for r in matching(load("h200-wide-profile"), **{"pass": "product"}))
    product = ["One of its products alone", "", number(plain), number(fp8), f"{plain / fp8:.2f}x"]
    return table(
        ["", "Rows, inputs, outputs", "bf16", "FP8", "Speed-up"],
        [*map(row, distinct(records, "workload")), product],
    )


def best_curves() -> list[Record]:
    """Each recipe at the learning rate with its lowest last loss."""
    records = load("h200-curves")
    runs = (matching(records, by=by) for by in RECIPES if by in distinct(records, "by"))
    return [min(own, key=lambda run: float(run["losses"][-1][1])) for own in runs]


def seconds_to(run: Record, goal: float) -> str:
    """Between the two validations around it. Empty if the run never gets there."""
    for (before, above), (step, loss) in pairwise(run["losses"]):
        if loss <= goal:
            steps = before + (step - before) * (above - goal) / (above - loss)
            return number(steps * run["ms"] / 1e3)
    return ""


def curves_table(recipes: Container[str]) -> str:
    runs = [run for run in best_curves() if run["by"] in recipes]

    def row(run: Record) -> list[str]:
        return [
            RECIPES[run["by"]],
            f"{run['lr']:g}",
            number(run["ms"]),
            f"{run['losses'][-1][1]:.4f}",
            *(seconds_to(run, goal) for goal in GOALS),
        ]

    header = ["", "Learning rate", "ms a step", "Last validation loss"]
    return table([*header, *(f"Seconds to {goal}" for goal in GOALS)], map(row, runs))


def error_table(records: list[Record]) -> str:
    def row(record: Record) -> list[str]:
        name, _, scales = record["by"].split()
        return [
            name.upper(),
            {"tensor": "One", "rows": "One a row"}[scales],
            *(f"{record[key]:.1%}" for key in ("loss", "median", "worst")),
        ]

    return table(
        ["Gradients", "Scales", "The loss", "The median gradient", "The worst"], map(row, records)
    )


def fp8_tables() -> dict[str, str]:
    return {
        "h200-wide": steps_table(load("h200-wide")),
        "h200-wide-profile": profile_table(load("h200-wide-profile")),
        "h200-fp8": layers_table(load("h200-fp8")),
        "h200-curves": curves_table(RECIPES.keys() - STATES),
        "h200-state-curves": curves_table(("fused", *STATES)),
        "fp8-error": error_table(load("cpu-fp8-error")),
    }


def plot_curves(path: Path) -> None:
    figure, (by_step, by_time) = pyplot.subplots(
        1, 2, figsize=(11, 4), layout="constrained", sharey=True
    )
    for run in best_curves():
        if run["by"] in (*STATES, "fp8 e5m2"):
            continue
        steps, losses = zip(*run["losses"][1:], strict=True)
        name = RECIPES[run["by"]].replace("`", "")
        style = {"linewidth": 1, "linestyle": "--" if name.startswith("PyTorch") else "-"}
        by_step.plot(steps, losses, label=name, **style)
        by_time.plot([step * run["ms"] / 1e3 for step in steps], losses, **style)
    by_step.set(xlabel="steps", ylabel="validation loss", ylim=(0.8, 1.6))
    by_time.set(xlabel="seconds")
    by_step.legend()
    figure.savefig(path, dpi=100)
