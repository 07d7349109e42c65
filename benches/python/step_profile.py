"""Says which kernels a step of examples/finetune spends its GPU time in.

It needs nvcc, and CUPTI from the toolkit or from PyTorch's nvidia-cuda-cupti package.
"""

import argparse
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from measurements import Record, record, save
from step_workloads import FAMILY_WORKLOADS, UNTIMED_STEPS, WIDE_WORKLOADS, WORKLOADS, run_finetune
from timer import device_name

GROUPED = "grouped_linear/8 16384x4096x14336"


class Span(NamedTuple):
    """The times are in ns."""

    start: int
    end: int
    blocks: int
    name: str


def build_tracer(folder: Path) -> Path:
    toolkit = Path(shutil.which("nvcc") or "nvcc").resolve().parent.parent
    roots = [toolkit, Path(sysconfig.get_path("purelib"), "nvidia")]
    header, library = (
        next(path for root in roots for path in root.rglob(name))
        for name in ("cupti.h", "libcupti.so.*")
    )
    source, tracer = Path(__file__).with_name("trace_kernels.cpp"), folder / "tracer.so"
    flags = ["-shared", "-Xcompiler=-fPIC", "--cudart=none", f"-I{header.parent}"]
    flags += [f"-Xlinker=--no-as-needed,{library},-rpath,{library.parent}", f"-o={tracer}"]
    subprocess.run(["nvcc", *flags, source], check=True)
    return tracer


def read_spans(trace: Path) -> list[Span]:
    lines = (line.split(maxsplit=3) for line in trace.read_text().splitlines())
    return sorted(
        Span(int(start), int(end), int(blocks), name) for start, end, blocks, name in lines
    )


def read_steps(trace: Path) -> list[list[Span]]:
    """A step ends with the optimizer's last kernel."""
    steps: list[list[Span]] = [[]]
    was_updating = False
    for span in read_spans(trace):
        is_updating = span.name.startswith("update")
        if was_updating and not is_updating:
            steps.append([])
        steps[-1].append(span)
        was_updating = is_updating
    return steps[UNTIMED_STEPS:-1]


def summarize(workload: str, by: str, steps: list[list[Span]]) -> list[Record]:
    """A row for each kernel, as its pass. One that starts early counts from the last one's end."""
    times: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    busy_until = steps[0][0].start
    for start, end, _, name in (span for step in steps for span in step):
        times["idle"] += max(start - busy_until, 0)
        times[name] += max(end - max(start, busy_until), 0)
        launches[name] += 1
        busy_until = max(busy_until, end)
    return [
        record(device_name(), workload, by, name, ns / len(steps) / 1e6)
        | {"launches": launches[name] / len(steps)}
        for name, ns in times.most_common()
    ]


def grouped_kernels(trace: Path) -> list[Record]:
    """The mean time of a product in the trace of benches/fp8.rs on Mixtral's shape."""
    spans = read_spans(trace)
    records = []
    for by, part in (("bf16", "_transposed"), ("fp8", "grouped_e4m3")):
        ns = [span.end - span.start for span in spans if part in span.name]
        records.append(record(device_name(), GROUPED, by, "product", sum(ns) / len(ns) / 1e6))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--wide", action="store_true", help="the 1B with FP8 and with Muon")
    parser.add_argument("--grouped", type=Path, help="the built benches/fp8.rs, to trace it too")
    arguments = parser.parse_args()
    runs = [(w, "fused") for w in WORKLOADS + FAMILY_WORKLOADS if w.device == "cuda"]
    if arguments.wide:
        runs = [(WIDE_WORKLOADS[0], by) for by in ("fused", "fp8", "muon")]
    records: list[Record] = []
    with tempfile.TemporaryDirectory() as folder:
        tracer, trace = build_tracer(Path(folder)), Path(folder, "trace.txt")
        environment = {**os.environ, "CUDA_INJECTION64_PATH": str(tracer), "TRACE_FILE": str(trace)}
        for workload, by in runs:
            shorter = replace(workload, steps=workload.steps // 2)
            run_finetune(arguments.finetune, shorter, by, environment)
            records += summarize(workload.name, by, read_steps(trace))
        if arguments.grouped:
            subprocess.run([arguments.grouped, "--bench", GROUPED], check=True, env=environment)
            records += grouped_kernels(trace)
    save(records, arguments.output)


if __name__ == "__main__":
    main()
