"""The tables of the losses of post-training, and of grouped PolyNorm."""

from measurements import Record, matching
from tables import distinct, load, number, table

LOSSES = {
    "linear_log_probs": "Log-probabilities",
    "linear_log_probs_frozen_head": "The same under a frozen head",
    "linear_log_probs_entropy": "Log-probabilities and entropy",
    "linear_kl": "KL",
    "linear_reverse_kl": "Reverse KL",
    "linear_jensen_shannon": "Jensen-Shannon",
}


def losses_table(ours: list[Record], peers: list[Record]) -> str:
    def row(peer: Record) -> list[str]:
        (own,) = matching(ours, workload=peer["workload"])
        cells = (f"{number(r['ms'])} / {number(r['extra_bytes'] / 1e9)}" for r in (own, peer))
        return [LOSSES[peer["workload"].split()[0]], *cells]

    return table(["Loss", "This crate", "Liger-Kernel"], map(row, peers))


def poly_norm_table(ours: list[Record]) -> str:
    def row(workload: str) -> list[str]:
        (copy,) = matching(ours, workload=workload, by="copy")
        cells = (
            f"{number(r['ms'])} ({r['bytes'] / r['ms'] * copy['ms'] / copy['bytes']:.0%})"
            for r in matching(ours, workload=workload, by="fused")
        )
        return [workload.split()[1].replace("x", ", "), *cells]

    workloads = distinct(matching(ours, by="copy"), "workload")
    return table(["Rows, width, groups", "Forward", "Backward"], map(row, workloads))


def post_training_tables() -> dict[str, str]:
    ours = load("h100-post-training")
    return {
        "h100-post-training": losses_table(ours, load("h100-post-training-peers")),
        "h100-grouped-poly-norm": poly_norm_table(ours),
    }
