"""The tables and the plot of a whole training step, and the table of its agreement."""

import json
import re
from pathlib import Path
from statistics import median

from matplotlib import pyplot
from measurements import Record, matching
from tables import DOCS, distinct, load, number, table

WORKLOADS = {
    "smollm2-135m 4x1024": "SmolLM2-135M, 4 x 1024",
    "smollm2-135m 32x1024": "SmolLM2-135M, 32 x 1024",
    "llama-3.2-1b 16x1024": "Llama-3.2-1B, 16 x 1024",
    "qwen3-0.6b 16x1024": "Qwen3-0.6B, 16 x 1024",
    "gemma-3-1b 16x1024": "Gemma-3-1B, 16 x 1024",
    "qwen3-30b-a3b-4-layers 4x1024": "Qwen3-30B-A3B's 4 layers, 4 x 1024",
}
RIVALS = {
    "fused": "candle-fused",
    "graphs": "PyTorch, compiled whole, CUDA graphs",
    "compile": "PyTorch, compiled by layer",
    "liger": "PyTorch with Liger-Kernel",
    "eager": "PyTorch eager",
}
VARIANTS = {
    "clipped": "candle-fused, clipping",
    "no replay": "candle-fused, `--no-replay`",
    "checkpointing": "candle-fused, `--checkpointing`",
}
ENGINE = "candle's kernels, and all fills and copies"
# A kernel belongs to the first part whose pattern its name starts with.
PARTS = {
    "Products by cuBLASLt": "nvjet|.*(gemm|cublas|cutlass)",
    "Products with the gate": "(silu|gelu)_(forward|backward)$",
    "Grouped products": ".*_deferred",
    "Routing, and the experts' gate": "choose_|softmax|place_rows|combine_|spread_|silu_mul",
    "Logits and the loss": "powers|plan_groups|shifts|factors|(re)?scaled|both_|neither_|losses",
    "Attention": "(forward|dq|dkv)_[0-9]|row_stats|sum_key_parts|plan_attention",
    "Norms": ".*rms_norm|sum_rows",
    "RoPE and QK-norm": "halves_|qk_norm",
    "Packing weights": "join_",
    "AdamW": "update|decide",
    ENGINE: "memset|memcpy|.*_(bf16|f32|u32)$",
    "Embedding, and sorting rows": "select_rows|.*_digits|find_starts|sum_(selected|nodes)",
    "Idle": "idle",
    "Others": "",
}
CHECKS = {
    "loss at the start": "The first loss",
    "worst gradient at the start": "The worst gradient",
    "transformers' worst gradient at the start": "The same for transformers in that dtype",
    "worst ratio at the start": "The worst ratio of a gradient's error to transformers' own",
    "worst step": "The worst step's loss, against transformers in that dtype",
    "worst step against f32": "The same against f32",
    "transformers' worst step": "Transformers' own bf16 against f32",
    "worst gradient after training": "The worst gradient, after training",
    "worst ratio after training": "The worst ratio, after training",
    "validation loss of what was saved": "The validation loss of what was saved",
}


def speeds_table(records: list[Record], rows: dict[str, str], cell: str) -> str:
    def fill(record: Record) -> str:
        peak = number((record["peak_bytes"] or 0) / 1e9)
        speed = f"{float(format(record['tokens_per_second'], '.3g')):,.0f}"
        return cell.format(ms=number(record["ms"]), speed=speed, peak=peak)

    header = ["", *(WORKLOADS[name] for name in distinct(records, "workload"))]
    present = (by for by in rows if by in distinct(records, "by"))
    return table(header, ([rows[by], *map(fill, matching(records, by=by))] for by in present))


def rounds_table(records: list[Record]) -> str:
    def row(workload: str) -> list[str]:
        rounds = [
            [record["ms"] / 1e3 for record in matching(records, workload=workload, by=by)]
            for by in ("fused", "eager")
        ]
        ratio = median(rounds[1]) / median(rounds[0])
        cells = (", ".join(map(number, times)) for times in rounds)
        return [workload.rsplit(maxsplit=1)[-1], *cells, f"{ratio:.2f}x"]

    header = ["", RIVALS["fused"], RIVALS["eager"], "Speed, by the medians"]
    return table(header, map(row, distinct(records, "workload")))


def cold_start_table(records: list[Record]) -> str:
    def row(name: str) -> list[str]:
        times = [record["ms"] / 1e3 for record in records if record["pass"] == name]
        return [name.capitalize(), ", ".join(map(number, times)), number(median(times))]

    return table(["", "Each round", "Median"], map(row, distinct(records, "pass")))


def part_of(kernel: str) -> str:
    return next(part for part, pattern in PARTS.items() if re.match(pattern, kernel))


def profile_table(records: list[Record]) -> str:
    workloads = distinct(records, "workload")

    def cell(workload: str, part: str) -> str:
        kernels = matching(records, workload=workload)
        ms = sum(r["ms"] for r in kernels if part_of(r["pass"]) == part)
        busy = sum(r["ms"] for r in kernels if r["pass"] != "idle")
        return f"{ms:.2f} ({ms / busy:.1%})" if part == ENGINE else f"{ms:.2f}"

    present = {part_of(record["pass"]) for record in records}
    parts = (part for part in PARTS if part in present)
    rows = [[part, *(cell(name, part) for name in workloads)] for part in parts]
    return table(["Part", *(WORKLOADS[name] for name in workloads)], rows)


def agreement(name: str) -> dict[str, float]:
    """What `examples/finetune/proof/compare.py --record` wrote."""
    path = DOCS / "measurements" / "agreement" / f"{name}.json"
    return dict(json.loads(path.read_text()))


def proof_table() -> str:
    runs = {
        "CPU, f32, real weights": agreement("cpu"),
        "The same with LoRA, on chat": agreement("cpu-chat"),
        "H100, bf16": agreement("h100"),
    }

    def row(check: str) -> list[str]:
        figures = (run.get(check) for run in runs.values())
        return [CHECKS[check], *("" if figure is None else f"{figure:.3g}" for figure in figures)]

    falls = (
        f"{run['validation loss before']:.2f} to {run['validation loss after']:.2f}"
        for run in runs.values()
    )
    return table(["Error of", *runs], [*map(row, CHECKS), ["(The validation loss itself)", *falls]])


def step_tables() -> dict[str, str]:
    return {
        "headline": speeds_table(load("h200-step"), RIVALS | VARIANTS, "{speed} / {peak}"),
        "h100-step": speeds_table(load("h100-step"), RIVALS | VARIANTS, "{ms} / {peak}"),
        "h100-families": speeds_table(load("h100-families"), RIVALS, "{ms} / {peak}"),
        "h100-step-profile": profile_table(load("h100-step-profile")),
        "cpu-step": rounds_table(load("cpu-step")),
        "cold-start": cold_start_table(load("h200-cold-start")),
        "proof": proof_table(),
    }


def plot_step(path: Path) -> None:
    records = load("h200-step")
    workloads = distinct(records, "workload")
    measures = {
        "thousand tokens/s (more is better)": ("tokens_per_second", 1e3),
        "peak GB (less is better)": ("peak_bytes", 1e9),
    }
    figure, grid = pyplot.subplots(
        len(measures), len(workloads), figsize=(11, 4.4), layout="constrained", sharey=True
    )
    colors = ["C1" if by == "fused" else "silver" for by in RIVALS]
    for panels, (label, (key, unit)) in zip(grid, measures.items(), strict=True):
        for panel, workload in zip(panels, workloads, strict=True):
            values = [matching(records, workload=workload, by=by)[0][key] / unit for by in RIVALS]
            bars = panel.barh(list(RIVALS.values()), values, color=colors)
            panel.bar_label(bars, list(map(number, values)), padding=3)
            panel.set(xlabel=label, xlim=(0, 1.2 * max(values)), xticks=[])
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel, workload in zip(grid[0], workloads, strict=True):
        panel.set_title(WORKLOADS[workload])
    grid[0][0].invert_yaxis()
    figure.savefig(path, dpi=100)
