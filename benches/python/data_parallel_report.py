"""The tables of data parallelism, with an estimate of its scaling from one rank's trace."""

from measurements import Record, matching
from tables import distinct, load, number, table

MODELS = {
    "smollm2-135m 32x1024": "135M, 32 x 1024",
    "llama-3.2-1b 16x1024": "1B, 16 x 1024",
    "llama-3.1-8b 2x2048": "8B, 2 x 2048",
}
RUNS = {
    "without nccl": "Built without `nccl`",
    "alone": "One process",
    "1 ranks": "One rank that goes through NCCL",
    "2 ranks": "Rank 0 of 2",
    "3 ranks": "Rank 0 of 3",
}
# The ranks, and the published GB/s in each direction of a ring's slowest link.
CLUSTERS = {
    "8, NVLink": (8, 450),
    "64, 8 x 400 Gb/s a node": (64, 400),
    "64, 400 Gb/s a node": (64, 50),
    "8, PCIe 4.0": (8, 32),
}
SHARE_OF_RATE = 0.8
MS_PER_HOP = 0.005
BYTES_PER_WEIGHT = 2


def estimated_ms(timeline: list[Record], ranks: int, rate: float) -> float:
    """Each bucket leaves when it is ready and the link is free. The all-gather overlaps nothing."""

    def ring_ms(size: float) -> float:
        return (ranks - 1) * (size / ranks / (SHARE_OF_RATE * rate * 1e6) + MS_PER_HOP)

    *buckets, optimizer, end = timeline
    now = 0.0
    for bucket in buckets:
        now = max(now, bucket["ms"]) + ring_ms(bucket["bytes"])
    weights = BYTES_PER_WEIGHT * sum(bucket["elements"] for bucket in buckets)
    # The norm's all-reduce goes round twice.
    return float(now + 2 * ring_ms(0) + (end["ms"] - optimizer["ms"]) / ranks + ring_ms(weights))


def estimate_table(records: list[Record]) -> str:
    def row(workload: str) -> list[str]:
        timeline = matching(records, workload=workload, by="timeline")
        alone, traced = (
            matching(records, workload=workload, by=by)[0] for by in ("alone", "1 ranks")
        )
        # A trace's one step may be faster than the mean.
        excess = max(traced["ms"] - timeline[-1]["ms"], 0)
        times = (estimated_ms(timeline, *cluster) + excess for cluster in CLUSTERS.values())
        return [MODELS[workload], *(f"{number(ms)} / {alone['ms'] / ms:.0%}" for ms in times)]

    return table(
        ["GPUs", *CLUSTERS], map(row, distinct(matching(records, by="timeline"), "workload"))
    )


def runs_table(records: list[Record]) -> str:
    def row(record: Record) -> list[str]:
        is_shared = record["by"] in ("2 ranks", "3 ranks")
        ms = "" if is_shared else f"{record['ms']:.1f}"
        return [
            MODELS[record["workload"]],
            RUNS[record["by"]],
            ms,
            number(record["peak_bytes"] / 1e9),
        ]

    ordered = (r for name in MODELS for by in RUNS for r in matching(records, workload=name, by=by))
    return table(["Model and batch", "Run", "ms", "Peak GB"], map(row, ordered))


def overlap_table(records: list[Record]) -> str:
    sends = matching(records, by="overlap")
    header = ["Transfer", *(str(i + 1) for i in range(len(sends)))]
    rows = (
        ("Kernels that begin while it runs", "during"),
        ("Kernels that begin after its start", "after"),
    )
    return table(header, ([title, *(str(send[key]) for send in sends)] for title, key in rows))


def data_parallel_tables() -> dict[str, str]:
    records = load("h200-data-parallel")
    return {
        "h200-ranks": runs_table(records),
        "h200-overlap": overlap_table(records),
        "scaling-estimate": estimate_table(records),
    }
