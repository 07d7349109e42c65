"""Writes the Parquet files as pyarrow, and so Hugging Face's datasets, writes them.

python tests/data/make_parquet.py, after make_chat.py.
"""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).resolve().parent

lines = (HERE / "text.txt").read_text().splitlines()
pairs = [{"id": i, "prompt": line[:9], "completion": line[9:30]} for i, line in enumerate(lines)]
pq.write_table(pa.Table.from_pylist(pairs), HERE / "pairs.parquet", row_group_size=4)

cases = (HERE / "chat" / "alternating.jsonl").read_text().splitlines()
talks = [{"messages": json.loads(case)["record"]["messages"]} for case in cases]
pq.write_table(pa.Table.from_pylist(talks), HERE / "chat" / "talks.parquet", compression="zstd")
