"""The tables of attention."""

from measurements import Record
from tables import load, number, table, times


def cell(ms: dict[tuple[str, str, str], float], name: str, by: str) -> str:
    found = (ms.get((name, by, p)) for p in ("forward", "both", "sustained"))
    return " / ".join(map(number, filter(None, found)))


class Attention:
    """Every figure for attention on one machine."""

    def __init__(self, machine: str) -> None:
        self.facts: dict[str, Record] = {}
        self.times: dict[tuple[str, str, str], float] = {}
        self.peaks: dict[tuple[str, str], float] = {}
        for end in ("", "-peers"):
            for r in load(f"{machine}-attention{end}"):
                name, by = r["workload"], r["by"]
                self.facts.setdefault(name, r)
                self.times[name, by, r["pass"]] = r["ms"]
                if r.get("peak_bytes"):
                    self.peaks[name, by] = r["peak_bytes"] / 1e9

    def table(self, columns: dict[str, str]) -> str:
        def row(name: str) -> list[str]:
            ours, *others = (cell(self.times, name, by) for by in ["fused", *columns])
            rate = self.facts[name]["flops"] / self.times[name, "fused", "both"] / 1e9
            return [name, ours, number(rate), number(self.times[name, "fused", "graph"]), *others]

        header = ["Workload", "This crate", "TFLOP/s", "In the graph", *columns.values()]
        return table(header, map(row, self.facts))

    def memory_table(self, columns: dict[str, str], names: list[str]) -> str:
        rows = ([name, *(number(self.peaks[name, by]) for by in columns)] for name in names)
        return table(["Workload", *columns.values()], rows)


def ampere_table() -> str:
    measured = Attention("h200-ptx80")

    def row(name: str) -> list[str]:
        ours, theirs = (measured.times[name, by, "both"] for by in ("fused", "flash"))
        cells = (cell(measured.times, name, by) for by in ("fused", "flash"))
        return [name, *cells, f"{ours / theirs:.2f}"]

    header = ["Workload", "This crate", "FlashAttention-2", "Of its time, both"]
    return table(header, map(row, measured.facts))


def turing_table() -> str:
    name = "causal f16 16x1024x9x3x64"
    runs = (times(load(f"h200-ptx75-attention{end}")) for end in ("", "-fma"))
    row = [name, *(cell(ms, name, "fused") for ms in runs)]
    return table(["Workload", "Tensor cores", "f32 arithmetic"], [row])


def attention_tables() -> dict[str, str]:
    h100, peers = Attention("h100"), {"cudnn": "cuDNN", "flash": "FlashAttention-2"}
    long = ["causal bf16 1x32768x32x8x128", "causal bf16 16x1024x9x3x64"]
    return {
        "h100-attention": h100.table(peers | {"efficient": "PyTorch, f32"}),
        "ptx80-attention": ampere_table(),
        "ptx75-attention": turing_table(),
        "h100-attention-memory": h100.memory_table({"fused": "This crate"} | peers, long),
        "cpu-attention": Attention("cpu").table({"flash": "PyTorch"}),
    }
