"""Reads what `cargo bench` recorded, and writes a peer's records the same way."""

import argparse
import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_arguments(description: str | None) -> tuple[list[Record], Path]:
    """This crate's records, and where the peers' go."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ours", type=Path, help="the JSON file that cargo bench wrote")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    return json.loads(arguments.ours.read_text()), arguments.output


def save(records: list[Record], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
