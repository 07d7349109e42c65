"""The tables of the parts of a training step."""

import re

from measurements import by_workload
from operator_report import PEERS
from tables import load, number, table, times


class Training:
    """Every figure for the parts of a training step on one machine."""

    def __init__(self, machine: str) -> None:
        ours = load(f"{machine}-training")
        self.facts = by_workload(ours)
        self.times = times(ours + load(f"{machine}-training-peers"))

    def cell(self, name: str, column: str) -> str:
        """`column` is `by: pass / pass`, `share: pass`, or one of the workload's facts."""
        if column in self.facts[name]:
            return f"{self.facts[name][column] / 1e9:.2f}"
        by, passes = column.split(": ")
        if by == "share":
            ours = self.facts[name]["bytes"] / self.times[name, "fused", passes]
            copy = self.facts["copy"]["bytes"] / self.times["copy", "stock", "forward"]
            return f"{ours / copy:.0%}"
        found = (self.times.get((name, by, pass_name)) for pass_name in passes.split(" / "))
        return " / ".join(map(number, filter(None, found)))

    def table(self, kinds: str, columns: dict[str, str]) -> str:
        """For the workloads whose names begin with a match of `kinds`."""
        names = (name for name in self.facts if re.match(kinds, name))
        rows = ([name, *(self.cell(name, column) for column in columns.values())] for name in names)
        return table(["Workload", *columns], rows)


def training_tables() -> dict[str, str]:
    h100, cpu = Training("h100"), Training("cpu")
    both, steps = "forward / both", "sustained step / sustained clipped step"
    ours = {"This crate": f"fused: {both}"}
    graphs = {"In the graph": "fused: graph", "Stock in the graph": "stock: graph"}
    eager, compiled = {PEERS["eager"]: f"eager: {both}"}, {PEERS["compile"]: f"compile: {both}"}
    replayed = {"Replayed": f"replayed: {both}"}
    streams = ours | {"Of copy": "share: both"} | graphs | eager | compiled
    head = {"This crate": "fused: both / sustained", "Three products": "bare: both / sustained"}
    head |= {"GB beyond": "graph_extra_bytes", **{PEERS[by]: f"{by}: both" for by in PEERS}}
    adamw = {"This crate": f"fused: {steps}", "Of copy": "share: sustained step"}
    adamw |= {"PyTorch fused": f"eager: {steps}", "Replayed": f"replayed: {steps}"}
    stock_step = {"Stock candle": "stock: step"}
    on_cpu = f"{both} / step / clipped step"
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
