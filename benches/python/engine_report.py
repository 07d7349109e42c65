"""The tables of `cargo fused`: whole models beside PyTorch, and `Tensor`'s own methods."""

from measurements import matching
from tables import distinct, load, number, table, times


def steps_table(machine: str) -> str:
    records = load(f"{machine}-models") + load(f"{machine}-models-peers")
    rows = {(r["workload"], r["by"]): r for r in records}
    titles = {"cargo fused": "`cargo fused`", "eager": "PyTorch eager", "compile": "Compiled"}
    columns = distinct(records, "by")

    def cell(name: str, by: str) -> str:
        peak = rows[name, by].get("peak_bytes")
        return number(rows[name, by]["ms"]) + (f" / {number(peak / 1e9)}" if peak else "")

    def row(name: str) -> list[str]:
        ours, eager = rows[name, "cargo fused"], rows[name, "eager"]
        shape = " x ".join(str(size) for size in ours["shape"] if size)
        ratios = (f"{ours[key] / eager[key]:.2f}" for key in ("ms", "peak_bytes") if ours.get(key))
        return [f"{name}, {shape}", *(cell(name, by) for by in columns), " / ".join(ratios)]

    header = ["Model and batch", *(titles[by] for by in columns), "Of eager's"]
    return table(header, map(row, distinct(records, "workload")))


def methods_table() -> str:
    files = [f"{machine}-methods{by}" for machine in ("h100", "cpu") for by in ("", "-stock")]
    rates = [{r["workload"]: r["bytes"] / r["ms"] for r in load(name)} for name in files]
    rows = (
        [name, *(f"{rate[name] / rate['copy']:.0%}" if name in rate else "" for rate in rates)]
        for name in distinct(load(files[0]), "workload")
    )
    return table(["Method", "H100", "H100, candle's", "CPU", "CPU, candle's"], rows)


def overhead_table() -> str:
    records = load("h100-engine")
    ms, names = times(records), distinct(matching(records, **{"pass": "engine"}), "workload")
    ratios = sorted(ms[name, "fused", "engine"] / ms[name, "fused", "both"] for name in names)
    cells = [f"{ratio:.2f}" for ratio in (ratios[len(ratios) // 2], ratios[-1])]
    return table(["Operators", "The median", "The worst"], [[str(len(ratios)), *cells]])


def inference_table() -> str:
    records = load("h100-drop-in-patched")
    both = [times(records), times(load("h100-drop-in"))]

    def cell(name: str, pass_name: str) -> str:
        return " / ".join(number(ms[name, "fused", pass_name]) for ms in both)

    rows = (
        [name, cell(name, "batch"), cell(name, "one")] for name in distinct(records, "workload")
    )
    return table(["Model", "The batch", "One"], rows)


def engine_tables() -> dict[str, str]:
    return {
        "h200-models": steps_table("h200"),
        "h100-models": steps_table("h100"),
        "cpu-models": steps_table("cpu"),
        "methods": methods_table(),
        "h100-engine": overhead_table(),
        "h100-inference": inference_table(),
    }
