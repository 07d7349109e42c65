"""The tables of convolutions, pooling and resizing."""

from measurements import Record, by_workload
from tables import load, number, table, times


class Layers:
    """Every figure of the benchmark on one machine. `builds` names the files of this crate's."""

    def __init__(self, machine: str, builds: dict[str, str]) -> None:
        records = {title: load(f"{machine}-conv{end}") for title, end in builds.items()}
        self.first = next(iter(records.values()))
        self.ours = {title: times(rows) for title, rows in records.items()}
        self.peer = times(load(f"{machine}-conv-peers"))

    def of(self, family: str) -> dict[str, Record]:
        return by_workload([r for r in self.first if r["workload"].startswith(family)])

    def convolutions(self) -> str:
        layers = self.of("conv ")

        def row(title: list[str], counts: dict[str, int]) -> list[str]:
            def total(ms: dict[tuple[str, str, str], float], by: str, pass_name: str) -> float:
                return sum(count * ms[name, by, pass_name] for name, count in counts.items())

            theirs = total(self.peer, "torch", "both")
            ours = (total(ms, "fused", "both") for ms in self.ours.values())
            graph = total(next(iter(self.ours.values())), "fused", "graph")
            cells = (f"{number(ms)} ({ms / theirs:.2f})" for ms in ours)
            return [*title, number(theirs), *cells, number(graph)]

        def title(name: str) -> list[str]:
            family, _, shape, what = name.split(", ")
            return [family.removeprefix("conv "), f"{shape}, {what}"]

        resnet = {name: r["count"] for name, r in layers.items() if "ResNet" in name}
        rows = [row(title(name), {name: 1}) for name in layers]
        rows.append(row(["**All**", "each of the above once"], dict.fromkeys(layers, 1)))
        rows.append(row(["**ResNet-50**", f"its {sum(resnet.values())} layers"], resnet))
        return table(["Network", "Layer", "PyTorch", *self.ours, "In the graph"], rows)

    def memory_bound(self, family: str) -> str:
        passes = {(r["workload"], r["pass"]): r for r in self.first if "bytes" in r}
        copy = next(r for r in passes.values() if r["by"] == "stock")

        def row(name: str) -> list[str]:
            both = [passes[name, pass_name] for pass_name in ("forward", "backward")]
            shares = (r["bytes"] / r["ms"] / (copy["bytes"] / copy["ms"]) for r in both)
            peer = self.peer.get((name, "torch", "both"))
            return [
                *name.split(", ")[:1:-1],
                " / ".join(f"{share:.0%}" for share in shares),
                number(sum(r["ms"] for r in both)),
                *([number(peer)] if peer else []),
            ]

        names = [name for name in self.of(family) if name != copy["workload"]]
        peer = ["PyTorch"] if family == "pool" else []
        return table(["Operator", "Shape", "Of copy", "Both", *peer], map(row, names))


def conv_tables() -> dict[str, str]:
    gpu = Layers("h100", {"With `cudnn`": "", "With `cuda`": "-own"})
    cpu = Layers("cpu", {"This crate": ""})
    return {
        "h100-conv": gpu.convolutions(),
        "h100-pool": gpu.memory_bound("pool"),
        "h100-small-planes": gpu.memory_bound("norm"),
        "cpu-conv": cpu.convolutions(),
        "cpu-pool": cpu.memory_bound("pool"),
    }
