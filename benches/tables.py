"""What the reports share: the measurements, and Markdown tables."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from records import Record

DOCS = Path(__file__).resolve().parent.parent / "docs"


def load(name: str) -> Any:
    return json.loads((DOCS / "measurements" / f"{name}.json").read_text())


def matching(records: list[Record], **labels: object) -> list[Record]:
    return [r for r in records if all(r[key] == value for key, value in labels.items())]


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
