"""What the reports share: the measurements, and Markdown tables."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from measurements import Record, read

DOCS = Path(__file__).resolve().parents[2] / "docs"


def load(name: str) -> list[Record]:
    return read(DOCS / "measurements" / f"{name}.json")


def times(records: list[Record]) -> dict[tuple[str, str, str], float]:
    return {(r["workload"], r["by"], r["pass"]): r["ms"] for r in records}


def distinct(records: list[Record], key: str) -> list[Any]:
    return [value for value in dict.fromkeys(r[key] for r in records) if value != "copy"]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def fill(page: Path, tables: dict[str, str]) -> None:
    """Rewrites the tables that `page` has marked."""
    region = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(region.sub(lambda m: f"{m[1]}\n{tables[m[2]]}\n\n{m[3]}", page.read_text()))
