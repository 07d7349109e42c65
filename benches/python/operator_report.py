"""The tables and the plot of single operators."""

from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

from matplotlib import pyplot
from measurements import Record, matching
from tables import distinct, load, number, table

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
    def load(name: str, dtype: str, has_peers: bool = True) -> "Results":
        def labelled(name: str) -> list[Record]:
            labels = ("section", "dtype", "shape", "operator")
            rows = load(name)
            for row in rows:
                row.update(zip(labels, row["workload"].split("/"), strict=True))
            return matching(rows, dtype=dtype)

        return Results(labelled(name), labelled(f"{name}-peers") if has_peers else [])

    def find(self, operator: str, pass_name: str, section: str = "main", **more: object) -> Record:
        labels = {"operator": operator, "pass": pass_name, "section": section}
        by = "stock" if operator == "copy" else "fused"
        (record,) = matching(self.ours, **(labels | {"by": by} | more))
        return record

    def operators(self) -> list[str]:
        return distinct(matching(self.ours, section="main"), "operator")

    def share(self, record: Record) -> str:
        """Of a copy's bandwidth."""
        return f"{speed(record) / speed(self.find('copy', 'forward')):.0%}"

    def peer_ms(self, operator: str, pass_name: str) -> dict[str, float]:
        """Each peer's better time of wall and kernels."""
        records = matching(self.peers, **{"operator": operator, "pass": pass_name})
        return {r["by"]: min(r[key] for key in ("ms", "kernel_ms") if key in r) for r in records}

    def passes_table(self) -> str:
        def row(name: str) -> list[str]:
            def times(*passes: str, by: str = "fused") -> list[str]:
                return [number(self.find(name, pass_name, by=by)["ms"]) for pass_name in passes]

            both, graph = self.find(name, "both"), self.find(name, "graph")
            gain = self.find(name, "graph", by="stock")["ms"] / graph["ms"]
            ours = [*times("forward", "backward", "both"), self.share(both), *times("graph")]
            return [label(name), *ours, *times("forward", "graph", by="stock"), f"{gain:.0f}x"]

        copy = self.find("copy", "forward")
        header = ["Operator", "Forward", "`backward::*`", "Both", "Of copy", "In the graph"]
        header += ["Stock forward", "Stock in the graph", "Speed-up in the graph"]
        rows = [row(name) for name in self.operators()]
        rows.append(["copy", number(copy["ms"]), *[""] * 7])
        return table(header, rows)

    def peers_table(self) -> str:
        peers = distinct(self.peers, "by")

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


def load_machines() -> dict[str, Results]:
    return {
        "H200, bf16": Results.load("h200-operators", "bf16"),
        "CPU, f32": Results.load("cpu-operators", "f32"),
        "CPU, bf16": Results.load("cpu-operators", "bf16"),
    }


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


def plot_operators(path: Path) -> None:
    machines = load_machines()
    figure, panels = pyplot.subplots(
        1, len(machines), figsize=(13, 12), layout="constrained", sharey=True
    )
    for panel, (device, results) in zip(panels, machines.items(), strict=True):
        names = results.operators()
        for slot, (peer, title) in enumerate({"stock": "stock candle", **PEERS}.items()):
            for index, name in enumerate(names):
                stock = {"stock": results.find(name, "graph", by="stock")["ms"]}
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


def ranges_table(machines: dict[str, Results]) -> str:
    """The worst and the best of the common operators."""

    def row(device: str, results: Results) -> list[str]:
        copy, shares, over_peers, over_stock = results.find("copy", "forward"), [], [], []
        for name in results.operators():
            both, graph = results.find(name, "both"), results.find(name, "graph")
            shares.append(speed(both) / speed(copy))
            over_peers.append(min(results.peer_ms(name, "both").values()) / both["ms"])
            over_stock.append(results.find(name, "graph", by="stock")["ms"] / graph["ms"])
        forms = ((shares, "{:.0%}"), (over_peers, "{:.2f}x"), (over_stock, "{:.1f}x"))
        return [device, *(f"{form.format(min(v))} to {form.format(max(v))}" for v, form in forms)]

    header = ["", "Of a copy's bandwidth", "Speed-up over the best PyTorch peer"]
    header += ["Over stock candle, through `backward()`"]
    return table(header, starmap(row, machines.items()))


def operator_tables() -> dict[str, str]:
    machines = load_machines()
    h200, cpu_f32, cpu_bf16 = machines.values()
    h100 = Results.load("h100-operators", "bf16", has_peers=False)
    in_full = {"H100, bf16": h100, "CPU, f32": cpu_f32, "CPU, bf16": cpu_bf16}
    tables = {"h100-widths": h100.widths_table(), "h100-shapes": shapes_table({"bf16": h100})}
    tables |= {"cpu-shapes": shapes_table({"f32": cpu_f32, "bf16": cpu_bf16})}
    tables |= {"skew": skew_table(in_full), "one-row": one_row_table(in_full)}
    for key, results in {"h200": h200, "cpu-f32": cpu_f32, "cpu-bf16": cpu_bf16}.items():
        tables |= {key: results.passes_table(), f"{key}-peers": results.peers_table()}
    return tables | {"h100-rare": rare_table("h100"), "headline-operators": ranges_table(machines)}
