"""The tables of what fits on which GPU."""

from measurements import Record, matching
from tables import distinct, load, number, table, times

CARDS = (8, 16, 24, 80)
# A card's gigabytes are binary ones, and the driver keeps a hundredth of them.
USABLE = 0.99 * 2**30
MODELS = {
    "llama-3.2-1b": "1B",
    "llama-3.1-8b": "8B",
    "llama-3.1-8b-4-windowed-layers": "4 layers of it",
}
METHODS = {
    "whole": "No flags",
    "whole checkpointing": "`--checkpointing`",
    "whole bf16": "`--optimizer-state bf16`",
    "whole 8bit": "`--optimizer-state 8bit --checkpointing`",
    "lora": "`--lora 16 --checkpointing`",
    "qlora": "`--lora 16 --checkpointing --quantize nf4`",
    "qlora checkpointing": "`--lora 16 --checkpointing`, on an NF4 checkpoint",
    "qlora offload": "`--lora 16 --offload`, on an NF4 checkpoint",
}
PEERS = {"liger": "PyTorch with Liger-Kernel", "peft qlora": "PEFT, bitsandbytes and Liger-Kernel"}
# The methods that each peer stands beside.
RIVALS = {
    "liger": ("whole", "whole bf16"),
    "peft qlora": ("whole checkpointing", "whole 8bit", "lora", "qlora"),
}


def model_and_batch(record: Record) -> list[str]:
    shape, batch = record["workload"].split()
    return [MODELS[shape], batch.replace("x", " x ")]


def fits_table(records: list[Record]) -> str:
    def row(record: Record) -> list[str]:
        sizes = (record[f"{kind}_bytes"] / 1e9 for kind in ("expected", "peak", "driver"))
        card = next(
            (f"{size} GB" for size in CARDS if record["driver_bytes"] < size * USABLE), "None"
        )
        return [
            *model_and_batch(record),
            METHODS[record["by"]],
            number(record["ms"]),
            *map(number, sizes),
            card,
        ]

    header = ["Model", "Batch", "Flags", "ms", "Announced", "Tensors", "The driver", "Fits on"]
    return table(header, (row(record) for record in records if record["by"] in METHODS))


def peers_table(records: list[Record]) -> str:
    def row(record: Record) -> list[str]:
        figures = (record["ms"], record["peak_bytes"] / 1e9)
        return [*model_and_batch(record), (METHODS | PEERS)[record["by"]], *map(number, figures)]

    rows = (
        row(record)
        for peer, rivals in RIVALS.items()
        for theirs in matching(records, by=peer)
        for record in matching(records, workload=theirs["workload"])
        if record["by"] in (peer, *rivals)
    )
    return table(["Model", "Batch", "Flags, or the peer", "ms", "Peak GB"], rows)


def layers_table(records: list[Record]) -> str:
    ms = {key[:2]: value / records[0]["layers"] for key, value in times(records).items()}
    rows = (
        [name.split()[1].split("x")[0], number(ms[name, "bf16"]), number(ms[name, "nf4"])]
        for name in distinct(records, "workload")
    )
    return table(["Rows", "bf16", "NF4"], rows)


def memory_tables() -> dict[str, str]:
    records = load("h200-memory")
    return {
        "h200-fits": fits_table(records),
        "h100-long": fits_table(load("h100-long")),
        "h200-memory": peers_table(records),
        "h200-nf4": layers_table(load("h200-nf4")),
    }
