"""The tables of attention."""

from measurements import Record
from tables import load, number, table


class Attention:
    """Every figure for attention on one machine."""

    def __init__(self, machine: str, *ends: str) -> None:
        self.facts: dict[str, Record] = {}
        self.times: dict[tuple[str, str, str], float] = {}
        self.peaks: dict[tuple[str, str], float] = {}
        for end in ("", "-peers", *ends):
            for r in load(f"{machine}-attention{end}"):
                name, by = r["workload"], end[1:] if end in ends else r["by"]
                self.facts.setdefault(name, r)
                self.times[name, by, r["pass"]] = r["ms"]
                if r.get("peak_bytes"):
                    self.peaks[name, by] = r["peak_bytes"] / 1e9

    def table(self, columns: dict[str, str]) -> str:
        def times(name: str, by: str, *passes: str) -> str:
            return " / ".join(
                map(number, filter(None, (self.times.get((name, by, p)) for p in passes)))
            )

        def row(name: str) -> list[str]:
            ours, *others = (
                times(name, by, "forward", "both", "sustained") for by in ["fused", *columns]
            )
            rate = self.facts[name]["flops"] / self.times[name, "fused", "both"] / 1e9
            return [name, ours, number(rate), times(name, "fused", "graph"), *others]

        header = ["Workload", "This crate", "TFLOP/s", "In the graph", *columns.values()]
        return table(header, map(row, self.facts))

    def memory_table(self, columns: dict[str, str], names: list[str]) -> str:
        rows = ([name, *(number(self.peaks[name, by]) for by in columns)] for name in names)
        return table(["Workload", *columns.values()], rows)


def attention_tables() -> dict[str, str]:
    h100, peers = Attention("h100", "-mma"), {"cudnn": "cuDNN", "flash": "FlashAttention-2"}
    long = ["causal bf16 1x32768x32x8x128", "causal bf16 16x1024x9x3x64"]
    return {
        "h100-attention": h100.table(peers | {"efficient": "PyTorch, f32", "mma": "`mma.sync`"}),
        "h100-attention-memory": h100.memory_table({"fused": "This crate"} | peers, long),
        "cpu-attention": Attention("cpu").table({"flash": "PyTorch"}),
    }
