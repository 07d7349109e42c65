"""Merges docs/measurements/*.json into the tables of the README and docs/, and draws their plots.

Each machine has MACHINE.json from `cargo bench` and MACHINE-peers.json from peers.py, and the
same for MACHINE-rare, MACHINE-grouped, MACHINE-training and MACHINE-attention. The other two
*_report.py read the rest.
"""

import re
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

from matplotlib import pyplot
from model_report import model_tables
from records import Record
from step_report import plot_step, step_tables
from tables import DOCS, distinct, fill, load, matching, number, table

PEERS = {"eager": "PyTorch eager", "compile": "torch.compile", "liger": "Liger-Kernel"}


def label(name: str) -> str:
    function, *variant = name.split()
    return " ".join([f"`{function}`", *variant])


def speed(record: Record) -> float:
    """In GB/s."""
    return float(record["bytes"] / record["ms"] / 1e6)


@dataclass
class Results:
    """One machine's figures for one dtype."""

    ours: list[Record]
    peers: list[Record]

    @staticmethod
    def load(machine: str, dtype: str) -> "Results":
        return Results(*(matching(load(machine + kind), dtype=dtype) for kind in ("", "-peers")))

    def find(self, operator: str, pass_name: str, section: str = "main", **more: object) -> Record:
        labels = {"operator": operator, "pass": pass_name, "section": section}
        (record,) = matching(self.ours, **labels, **more)
        return record

    def operators(self) -> list[str]:
        return distinct(matching(self.ours, section="main"), "operator")

    def share(self, record: Record) -> str:
        """Of a copy's bandwidth."""
        return f"{speed(record) / speed(self.find('copy', 'forward')):.0%}"

    def peer_ms(self, operator: str, pass_name: str) -> dict[str, float]:
        """Each peer's better time of wall and kernels."""
        records = matching(self.peers, **{"operator": operator, "pass": pass_name})
        return {r["peer"]: min(r["ms"], r["kernel_ms"]) for r in records}

    def passes_table(self) -> str:
        def row(name: str) -> list[str]:
            def times(*passes: str) -> list[str]:
                return [number(self.find(name, pass_name)["ms"]) for pass_name in passes]

            both, graph = self.find(name, "both"), self.find(name, "graph")
            gain = self.find(name, "stock_graph")["ms"] / graph["ms"]
            ours = [*times("forward", "backward", "both"), self.share(both), *times("graph")]
            return [label(name), *ours, *times("stock_forward", "stock_graph"), f"{gain:.0f}x"]

        copy = self.find("copy", "forward")
        header = ["Operator", "Forward", "`backward::*`", "Both", "Of copy", "In the graph"]
        header += ["Stock forward", "Stock in the graph", "Speed-up in the graph"]
        rows = [row(name) for name in self.operators()]
        rows.append(["copy", number(copy["ms"]), *[""] * 7])
        return table(header, rows)

    def peers_table(self) -> str:
        peers = distinct(self.peers, "peer")

        def row(name: str) -> list[str]:
            forward, both = self.peer_ms(name, "forward"), self.peer_ms(name, "both")
            cells = [
                f"{number(forward[p])} / {number(both[p])}" if p in both else "" for p in peers
            ]
            gain = min(both.values()) / self.find(name, "both")["ms"]
            return [label(name), *cells, f"{gain:.2f}x"]

        header = ["Operator", *(PEERS[peer] for peer in peers), "Speed-up over the best, both"]
        return table(header, map(row, self.operators()))

    def shares(self, name: str, section: str, shape: str) -> str:
        passes = (self.find(name, p, section, shape=shape) for p in ("forward", "backward"))
        return " / ".join(map(self.share, passes))

    def widths_table(self) -> str:
        swept = matching(self.ours, section="widths")
        names = distinct(swept, "operator")
        rows = (
            [shape.split("x")[1], *(self.shares(name, "widths", shape) for name in names)]
            for shape in distinct(swept, "shape")
        )
        return table(["Width", *map(label, names)], rows)


def rare_table(machine: str) -> str:
    results = Results.load(f"{machine}-rare", "bf16")
    (copy,) = matching(results.ours, operator="copy")

    def row(record: Record) -> list[str]:
        name, shape = record["operator"], record["shape"]
        passes = [results.find(name, p, "rare", shape=shape) for p in ("forward", "backward")]
        shares = " / ".join(f"{speed(timed) / speed(copy):.0%}" for timed in passes)
        peers = results.peer_ms(name, "both") if shape == copy["shape"] else {}
        cells = [number(peers[peer]) if peers else "" for peer in ("eager", "compile")]
        return [label(name), shape, shares, number(record["ms"]), *cells]

    header = ["Operator", "Shape", "Of copy", "Both", PEERS["eager"], PEERS["compile"]]
    return table(header, map(row, matching(results.ours, **{"pass": "both"})))


def shapes_table(machines: dict[str, Results]) -> str:
    def row(name: str, shape: str) -> list[str]:
        return [label(name), shape, *(r.shares(name, "shapes", shape) for r in machines.values())]

    timed = matching(next(iter(machines.values())).ours, **{"section": "shapes", "pass": "forward"})
    return table(["Operator", "Shape", *machines], (row(r["operator"], r["shape"]) for r in timed))


def skew_table(machines: dict[str, Results]) -> str:
    def row(device: str, results: Results) -> list[str]:
        skewed = matching(results.ours, **{"section": "skew", "pass": "both"})
        return [device, *(number(r["ms"]) for r in [results.find("embedding", "both"), *skewed])]

    return table(["Device", "Uniform", "Zipf", "All the same"], starmap(row, machines.items()))


def one_row_table(machines: dict[str, Results]) -> str:
    def row(name: str) -> list[str]:
        records = (results.find(name, "forward", "one_row") for results in machines.values())
        return [label(name), *(f"{record['ms'] * 1e3:.1f}" for record in records)]

    timed = matching(next(iter(machines.values())).ours, section="one_row")
    return table(["Operator", *machines], map(row, [*distinct(timed, "operator"), "copy"]))


class Grouped:
    """Every figure for the grouped product on one machine."""

    def __init__(self, *names: str) -> None:
        records = [record for name in names for record in load(name)]
        self.workloads = [record for record in records if "sizes" in record]
        self.times = {(r["workload"], r["by"], r["pass"]): r["ms"] for r in records if "ms" in r}

    def table(self, columns: dict[str, str], passes: list[str]) -> str:
        def row(workload: Record) -> list[str]:
            name, sizes = workload["workload"], workload["sizes"]
            shape = f"{len(sizes)}, {sum(sizes)}, {workload['k']}, {workload['n']}"
            times = ([self.times.get((name, by, p)) for p in passes] for by in columns)
            return [name, shape, *(" / ".join(map(number, filter(None, ms))) for ms in times)]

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


class Training:
    """Every figure for the parts of a training step on one machine."""

    def __init__(self, machine: str) -> None:
        records = load(f"{machine}-training") + load(f"{machine}-training-peers")
        self.facts = {r["workload"]: r for r in records if "ms" not in r}
        self.times = {(r["workload"], r["by"], r["pass"]): r["ms"] for r in records if "ms" in r}

    def cell(self, name: str, column: str) -> str:
        """`column` is `by: pass / pass`, `share: pass`, or one of the workload's facts."""
        if column in self.facts[name]:
            return f"{self.facts[name][column] / 1e9:.2f}"
        by, passes = column.split(": ")
        if by == "share":
            ours = self.facts[name]["bytes"] / self.times[name, "fused", passes]
            copy = self.facts["copy"]["bytes"] / self.times["copy", "stock", "forward"]
            return f"{ours / copy:.0%}"
        times = (self.times.get((name, by, pass_name)) for pass_name in passes.split(" / "))
        return " / ".join(map(number, filter(None, times)))

    def table(self, kinds: str, columns: dict[str, str]) -> str:
        """For the workloads whose names begin with a match of `kinds`."""
        names = (name for name in self.facts if re.match(kinds, name))
        rows = ([name, *(self.cell(name, column) for column in columns.values())] for name in names)
        return table(["Workload", *columns], rows)


def training_tables() -> dict[str, str]:
    h100, cpu = Training("h100"), Training("cpu")
    both, steps = "forward / with backward", "sustained step / sustained clipped step"
    ours = {"This crate": f"fused: {both}"}
    graphs = {"In the graph": "fused: graph", "Stock in the graph": "stock: graph"}
    eager, compiled = {PEERS["eager"]: f"eager: {both}"}, {PEERS["compile"]: f"compile: {both}"}
    replayed = {"Replayed": f"replayed: {both}"}
    streams = ours | {"Of copy": "share: with backward"} | graphs | eager | compiled
    head = {"This crate": "fused: both / sustained", "Three products": "bare: both / sustained"}
    head |= {"GB beyond": "graph_extra_bytes", **{PEERS[by]: f"{by}: both" for by in PEERS}}
    adamw = {"This crate": f"fused: {steps}", "Of copy": "share: sustained step"}
    adamw |= {"PyTorch fused": f"eager: {steps}", "Replayed": f"replayed: {steps}"}
    stock_step = {"Stock candle": "stock: step"}
    on_cpu = f"{both} / both / step / clipped step"
    return {
        "h100-streams": h100.table("rope|cross", streams | {PEERS["liger"]: f"liger: {both}"}),
        "h100-linear": h100.table("linear ", ours | replayed | eager | graphs),
        "h100-lora": h100.table("lora", ours | {"No adapter": f"bare: {both}"} | eager | compiled),
        "h100-head": h100.table("linear_cross", head),
        "h100-adamw": h100.table("adamw", adamw | stock_step),
        "cpu-training": cpu.table(
            "(?!copy|rope,)",
            {"This crate": f"fused: {on_cpu}", PEERS["eager"]: f"eager: {on_cpu}"}
            | {"In the graph": "fused: graph", "Stock candle": "stock: graph / step"},
        ),
    }


class Attention:
    """Every figure for attention on one machine."""

    def __init__(self, machine: str, *ends: str) -> None:
        self.facts: dict[str, Record] = {}
        self.times: dict[tuple[str, str, str], float] = {}
        self.peaks: dict[tuple[str, str], float] = {}
        for end in ("", "-peers", *ends):
            for r in load(f"{machine}-attention{end}"):
                name, by = r["workload"], end[1:] if end in ends else r.get("by", "fused")
                self.facts.setdefault(name, r)
                if "ms" in r:
                    self.times[name, by, r["pass"].replace("with backward", "both")] = r["ms"]
                elif r["peak_bytes"]:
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


def plot(machines: dict[str, Results], path: Path) -> None:
    figure, panels = pyplot.subplots(
        1, len(machines), figsize=(13, 12), layout="constrained", sharey=True
    )
    for panel, (device, results) in zip(panels, machines.items(), strict=True):
        names = results.operators()
        for slot, (peer, title) in enumerate({"stock": "stock candle", **PEERS}.items()):
            for index, name in enumerate(names):
                stock = {"stock": results.find(name, "stock_graph")["ms"]}
                if ms := (stock | results.peer_ms(name, "both")).get(peer):
                    gain = ms / results.find(name, "graph" if peer == "stock" else "both")["ms"]
                    style = {"color": f"C{slot}", "label": title if index == 0 else None}
                    bar = panel.barh(index + 0.21 * slot, gain - 1, 0.2, left=1, **style)
                    panel.bar_label(bar, [f"{gain:.1f}"], fontsize=7, padding=2)
        panel.set_yticks([index + 0.3 for index in range(len(names))], names)
        panel.set(
            xscale="log", xlim=(0.7, 400), title=device, xlabel="speed-up, forward + backward"
        )
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    h100 = Results.load("h100", "bf16")
    cpu_f32, cpu_bf16 = (Results.load("cpu", dtype) for dtype in ("f32", "bf16"))
    machines = {"H100, bf16": h100, "CPU, f32": cpu_f32, "CPU, bf16": cpu_bf16}
    tables = {"h100-widths": h100.widths_table(), "h100-shapes": shapes_table({"bf16": h100})}
    tables |= {"cpu-shapes": shapes_table({"f32": cpu_f32, "bf16": cpu_bf16})}
    tables |= {"skew": skew_table(machines), "one-row": one_row_table(machines)}
    for key, results in {"h100": h100, "cpu-f32": cpu_f32, "cpu-bf16": cpu_bf16}.items():
        tables |= {key: results.passes_table(), f"{key}-peers": results.peers_table()}
    tables |= grouped_tables() | training_tables() | attention_tables() | step_tables()
    tables |= model_tables() | {"h100-rare": rare_table("h100")}

    for page in (DOCS.parent / "README.md", DOCS / "benchmarks.md", DOCS / "finetune.md"):
        fill(page, tables)
    plot_step(DOCS / "step.png")
    plot(machines, DOCS / "speed-up.png")


if __name__ == "__main__":
    main()
