"""Merges docs/measurements/*.json into the tables of docs/benchmarks.md, and draws its plot.

Each machine has MACHINE.json from `cargo bench` and MACHINE-peers.json from peers.py.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
PEERS = {"eager": "PyTorch eager", "compile": "torch.compile", "liger": "Liger-Kernel"}

Record = dict[str, Any]


def matching(records: list[Record], **labels: object) -> list[Record]:
    return [r for r in records if all(r[key] == value for key, value in labels.items())]


def distinct(records: list[Record], key: str) -> list[Any]:
    return [value for value in dict.fromkeys(r[key] for r in records) if value != "copy"]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def speed(record: Record) -> float:
    """In GB/s."""
    return float(record["bytes"] / record["ms"] / 1e6)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


@dataclass
class Results:
    """One machine's figures for one dtype."""

    ours: list[Record]
    peers: list[Record]

    @staticmethod
    def load(machine: str, dtype: str) -> "Results":
        paths = (DOCS / "measurements" / f"{machine}{kind}.json" for kind in ("", "-peers"))
        return Results(*(matching(json.loads(path.read_text()), dtype=dtype) for path in paths))

    def find(self, operator: str, pass_name: str, section: str = "main", **more: object) -> Record:
        labels = {"operator": operator, "pass": pass_name, "section": section}
        (record,) = matching(self.ours, **labels, **more)
        return record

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
            ours = [*times("forward", "backward", "both"), number(speed(both)), *times("graph")]
            return [f"`{name}`", *ours, *times("stock_forward", "stock_graph"), f"{gain:.0f}x"]

        copy = self.find("copy", "forward")
        header = ["Operator", "Forward", "`backward::*`", "Both", "GB/s", "In the graph"]
        header += ["Stock forward", "Stock in the graph", "Speed-up in the graph"]
        rows = [row(name) for name in distinct(self.ours, "operator")]
        rows.append(["copy", number(copy["ms"]), "", "", number(speed(copy)), "", "", "", ""])
        return table(header, rows)

    def peers_table(self) -> str:
        peers = distinct(self.peers, "peer")

        def row(name: str) -> list[str]:
            forward, both = self.peer_ms(name, "forward"), self.peer_ms(name, "both")
            cells = [
                f"{number(forward[p])} / {number(both[p])}" if p in both else "" for p in peers
            ]
            gain = min(both.values()) / self.find(name, "both")["ms"]
            return [f"`{name}`", *cells, f"{gain:.2f}x"]

        header = ["Operator", *(PEERS[peer] for peer in peers), "Speed-up over the best, both"]
        return table(header, map(row, distinct(self.ours, "operator")))

    def widths_table(self) -> str:
        swept = matching(self.ours, section="widths")
        names = distinct(swept, "operator")

        def share(name: str, pass_name: str, width: int) -> str:
            copy = self.find("copy", "forward", "widths", width=width)
            return f"{speed(self.find(name, pass_name, 'widths', width=width)) / speed(copy):.0%}"

        rows = (
            [str(w), *(f"{share(n, 'forward', w)} / {share(n, 'backward', w)}" for n in names)]
            for w in distinct(swept, "width")
        )
        return table(["Width", *(f"`{name}`" for name in names)], rows)


def one_row_table(machines: dict[str, Results]) -> str:
    names = [*distinct(next(iter(machines.values())).ours, "operator"), "copy"]
    rows = (
        [label, *(f"{results.find(name, 'forward', 'one_row')['ms'] * 1e3:.1f}" for name in names)]
        for label, results in machines.items()
    )
    return table(["Device", *(f"`{name}`" for name in names)], rows)


def plot(machines: dict[str, Results], path: Path) -> None:
    figure, panels = pyplot.subplots(1, len(machines), figsize=(12, 4.2), layout="constrained")
    for panel, (label, results) in zip(panels, machines.items(), strict=True):
        names = distinct(results.ours, "operator")
        for slot, (peer, title) in enumerate({"stock": "stock candle", **PEERS}.items()):
            for index, name in enumerate(names):
                stock = {"stock": results.find(name, "stock_graph")["ms"]}
                if ms := (stock | results.peer_ms(name, "both")).get(peer):
                    gain = ms / results.find(name, "graph" if peer == "stock" else "both")["ms"]
                    style = {"color": f"C{slot}", "label": title if index == 0 else None}
                    bar = panel.barh(index + 0.21 * slot, gain - 1, 0.2, left=1, **style)
                    panel.bar_label(bar, [f"{gain:.1f}"], fontsize=7, padding=2)
        panel.set_yticks([index + 0.3 for index in range(len(names))], names)
        panel.set(xscale="log", xlim=(1, 400), title=label, xlabel="speed-up, forward + backward")
        panel.invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main() -> None:
    h100 = Results.load("h100", "bf16")
    cpu_f32, cpu_bf16 = (Results.load("cpu", dtype) for dtype in ("f32", "bf16"))
    machines = {"H100, bf16": h100, "CPU, f32": cpu_f32, "CPU, bf16": cpu_bf16}
    tables = {"h100-widths": h100.widths_table(), "one-row": one_row_table(machines)}
    for key, results in {"h100": h100, "cpu-f32": cpu_f32, "cpu-bf16": cpu_bf16}.items():
        tables |= {key: results.passes_table(), f"{key}-peers": results.peers_table()}

    page = DOCS / "benchmarks.md"
    region = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(region.sub(lambda m: f"{m[1]}\n{tables[m[2]]}\n\n{m[3]}", page.read_text()))
    plot(machines, DOCS / "speed-up.png")


if __name__ == "__main__":
    main()
