"""Rewrites the marked tables of the README and docs/ from docs/measurements, and the plots."""

from attention_report import attention_tables
from conv_report import conv_tables
from data_parallel_report import data_parallel_tables
from engine_report import engine_tables
from fp8_report import fp8_tables, plot_curves
from grouped_report import grouped_tables
from memory_report import memory_tables
from model_report import model_tables
from operator_report import operator_tables, plot_operators
from post_training_report import post_training_tables
from step_report import plot_step, step_tables
from tables import DOCS, fill, load, number, table, times
from training_report import training_tables

# Each has its workload, and the peers to choose the best from.
KERNELS = {
    "Causal attention, 4 x 4096 tokens, 32 heads of 128": (
        "causal bf16 4x4096x32x8x128",
        {"cudnn": "cuDNN", "flash": "FlashAttention-2"},
    ),
    "Cross entropy, 8192 x 49152 logits": (
        "cross_entropy 8192x49152",
        {"compile": "`torch.compile`", "liger": "Liger-Kernel"},
    ),
    "LM head and its loss, 16384 tokens, a vocabulary of 128256": (
        "linear_cross_entropy 16384x2048x128256",
        {"compile": "`torch.compile`", "liger": "Liger-Kernel"},
    ),
    "Grouped GEMM, 64 experts": (
        "256 or 768 rows",
        {"grouped_mm": "`torch._grouped_mm`", "replayed loop": "cuBLAS"},
    ),
}


def kernels_table() -> str:
    ms = times(load("h200-kernels") + load("h200-kernels-peers"))

    def row(title: str) -> list[str]:
        workload, peers = KERNELS[title]
        ours = ms[workload, "bf16" if "grouped_mm" in peers else "fused", "both"]
        graph = ms.get((workload, "fused", "graph"))
        best = min(peers, key=lambda peer: ms[workload, peer, "both"])
        theirs = f"{number(ms[workload, best, 'both'])}, {peers[best]}"
        return [title, number(ours), number(graph) if graph else "", theirs]

    return table(["", "This crate", "Through `backward()`", "The best peer"], map(row, KERNELS))


def main() -> None:
    tables = operator_tables() | grouped_tables() | training_tables() | attention_tables()
    tables |= conv_tables() | step_tables() | model_tables() | engine_tables()
    tables |= post_training_tables() | fp8_tables() | memory_tables() | data_parallel_tables()
    tables |= {"headline-kernels": kernels_table()}
    for page in (DOCS.parent / "README.md", *DOCS.rglob("*.md")):
        fill(page, tables)
    plot_step(DOCS / "results" / "step.png")
    plot_curves(DOCS / "results" / "curves.png")
    plot_operators(DOCS / "results" / "speed-up.png")


if __name__ == "__main__":
    main()
