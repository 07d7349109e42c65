"""The tables of candle-transformers' unchanged models, and of growth with the rows."""

from tables import distinct, load, number, table, times


def models_table(machine: str) -> str:
    records = load(f"{machine}-drop-in")
    ms = times(records)

    def cell(name: str, pass_name: str, other: str) -> str:
        ours, theirs = ms[name, "fused", pass_name], ms[name, other, pass_name]
        return f"{number(ours)} / {number(theirs)} ({theirs / ours:.2f}x)"

    rows = (
        [name, cell(name, "step", "composed"), *(cell(name, p, "stock") for p in ("batch", "one"))]
        for name in distinct(records, "workload")
    )
    return table(["Model", "Training step", "Inference, the batch", "Inference, one"], rows)


def growth_table() -> str:
    records = load("h100-growth")
    values = {(r["workload"], r["by"]): r for r in records}

    def growth(name: str, what: str) -> str:
        return f"{values[name, 'tenfold'][what] / values[name, 'once'][what]:.2f}x"

    names = distinct(records, "workload")
    rows = ([f"`{name}`", growth(name, "ms"), growth(name, "peak_bytes")] for name in names)
    return table(["Operator", "Time", "Memory"], rows)


def model_tables() -> dict[str, str]:
    tables = {f"{machine}-drop-in": models_table(machine) for machine in ("h100", "cpu")}
    return tables | {"h100-growth": growth_table()}
