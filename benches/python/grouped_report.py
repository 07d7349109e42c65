"""The tables of the grouped GEMM."""

from measurements import Record, by_workload
from tables import load, number, table, times


class Grouped:
    """Every figure for the grouped GEMM on one machine."""

    def __init__(self, *names: str) -> None:
        records = [record for name in names for record in load(name)]
        self.workloads = by_workload([r for r in records if "sizes" in r]).values()
        self.times = times(records)

    def table(self, columns: dict[str, str], passes: list[str]) -> str:
        def row(workload: Record) -> list[str]:
            name, sizes = workload["workload"], workload["sizes"]
            shape = f"{len(sizes)}, {sum(sizes)}, {workload['k']}, {workload['n']}"
            cells = ([self.times.get((name, by, p)) for p in passes] for by in columns)
            return [name, shape, *(" / ".join(map(number, filter(None, ms))) for ms in cells)]

        return table(["Groups", "Count, rows, K, N", *columns.values()], map(row, self.workloads))

    def gelu_table(self) -> str:
        def row(name: str) -> list[str]:
            passes = [f"bias and {form}{kept}" for form in forms for kept in ("", ", not saved")]
            plain = self.times[name, "bf16", "forward"]
            return [name, *(f"{self.times[name, 'bf16', p] / plain - 1:.1%}" for p in passes)]

        forms = ("gelu", "gelu_erf")
        header = ["Groups", "tanh", "tanh, not saved", "erf", "erf, not saved"]
        return table(header, (row(workload["workload"]) for workload in self.workloads))

    def passes_table(self, workload: str, passes: list[str]) -> str:
        return table(["Pass", "ms"], ([p, number(self.times[workload, "bf16", p])] for p in passes))


def grouped_tables() -> dict[str, str]:
    h100, cpu = Grouped("h100-grouped", "h100-grouped-peers"), Grouped("cpu-grouped")
    ours, dense = {"bf16": "This crate"}, {"dense": "One dense matmul"}
    peers = {"grouped_mm": "`torch._grouped_mm`", "replayed loop": "cuBLAS, replayed"}
    peers |= {"loop": "Loop in candle"}
    gradients = ["input gradient", "gelu' and bias gradient", "weight gradient"]
    gradients += ["weight and bias gradient", "accumulated in f32"]
    layer = ["inference", "forward", "frozen weights", "every gradient"]
    on_cpu = {"f32": "f32", "bf16": "bf16", "loop": "Loop in candle, f32"}
    return {
        "h100-grouped": h100.table(ours | peers | dense, ["forward", "both", "sustained"]),
        "h100-gelu": h100.gelu_table(),
        "h100-gradients": h100.passes_table("256 or 768 rows", gradients),
        "h100-layer": h100.passes_table("layer", layer),
        "cpu-grouped": cpu.table(on_cpu | {"dense": "One dense matmul, f32"}, ["forward", "both"]),
    }
