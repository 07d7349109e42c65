"""The one result schema, as in tests/testkit/src/measurement.rs.

A file is a JSON array of rows. Each has `device`, `workload`, `by`, `pass` and `ms`, and then any
facts of its workload.
"""

import argparse
import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

KEYS = ("device", "workload", "by", "pass", "ms")


def record(device: str, workload: str, by: str, pass_name: str, ms: float) -> Record:
    return dict(zip(KEYS, (device, workload, by, pass_name, round(ms, 5)), strict=True))


def read(path: Path) -> list[Record]:
    records: list[Record] = json.loads(path.read_text())
    if missing := {key for row in records for key in KEYS if key not in row}:
        raise ValueError(f"{path} has rows without {', '.join(sorted(missing))}")
    return records


def save(records: list[Record], path: Path) -> None:
    lines = (json.dumps(row, separators=(",", ":")) for row in records)
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def matching(records: list[Record], **labels: object) -> list[Record]:
    return [r for r in records if all(r[key] == value for key, value in labels.items())]


def by_workload(records: list[Record]) -> dict[str, Record]:
    """A row of each workload, for its facts."""
    return {r["workload"]: r for r in records}


def read_arguments(description: str | None) -> tuple[list[Record], Path]:
    """This crate's records, and where the peers' go."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ours", type=Path, help="the JSON file that cargo bench wrote")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    return read(arguments.ours), arguments.output
