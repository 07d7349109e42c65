"""Measures what one GPU can show of data parallelism in examples/finetune, built with `nccl`.

That is its cost on one rank, when each bucket is ready, and the memory of ranks that share the GPU.
It needs nvcc and CUPTI, as step_profile.py does.
"""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from measurements import Record, record, save
from step_profile import Span, build_tracer, read_spans
from step_workloads import Workload, finetune_command, run_finetune
from timer import device_name

SMALL = Workload("smollm2-135m", 32, 1024, steps=1)
MEDIUM = Workload("llama-3.2-1b", 16, 1024, steps=10)
LARGE = Workload("llama-3.1-8b", 2, 2048, steps=4)
# Each workload's flags, and the bytes of an element of its gradients' sum.
FLAGS = {
    SMALL.shape: (["--clip=1"], 4),
    MEDIUM.shape: (["--clip=1"], 4),
    LARGE.shape: (["--clip=1", "--optimizer-state=8bit", "--checkpointing"], 2),
}
# The elements that a block of the optimizer's kernels takes.
CHUNK = 8192
ROUNDS = 3


def environments(size: int) -> list[dict[str, str]]:
    """Ranks share a GPU if each claims a host of its own. They talk over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {
        **os.environ,
        "NCCL_COMM_ID": address,
        "NCCL_IB_DISABLE": "1",
        "WORLD_SIZE": str(size),
    }
    names = ("RANK", "LOCAL_RANK", "NCCL_HOSTID")
    return [shared | dict.fromkeys(names, str(rank)) for rank in range(size)]


def run_ranks(program: Path, workload: Workload, size: int, tracing: dict[str, str]) -> Record:
    """Rank 0's figures."""
    first, *others = environments(size)
    flags = FLAGS[workload.shape][0]
    with tempfile.TemporaryDirectory() as folder:
        command = finetune_command(program, workload, Path(folder), flags)
        ranks = [subprocess.Popen(command, env=environment) for environment in others]
        row = run_finetune(program, workload, f"{size} ranks", first | tracing, flags)
        if any(rank.wait() for rank in ranks):
            raise RuntimeError(f"{workload.name}: a rank has failed")
    return row


def last_step(trace: Path) -> list[Span]:
    """From the end of one update to the end of the next."""
    spans = read_spans(trace)
    *_, before, last = (span for span in spans if span.name.startswith("update"))
    return [span for span in spans if before.end <= span.start <= last.start]


def timeline(workload: Workload, step: list[Span]) -> list[Record]:
    """When each bucket has been packed on one rank, and when the optimizer begins and ends."""

    def row(name: str, ns: int, elements: int = 0) -> Record:
        figures = {"elements": elements, "bytes": elements * FLAGS[workload.shape][1]}
        ms = (ns - step[0].start) / 1e6
        return record(device_name(), workload.name, "timeline", name, ms) | figures

    packs = [span for span in step if span.name == "accumulate"]
    rows = [row("bucket", span.end, span.blocks * CHUNK) for span in packs]
    optimizer = next(span for span in step if span.name == "squares")
    return [*rows, row("optimizer", optimizer.start), row("end", step[-1].end)]


def overlap(workload: Workload, step: list[Span]) -> list[Record]:
    """Each bucket's transfer, with the backward pass's kernels that begin during it and after."""
    packs = [span for span in step if span.name == "accumulate"]
    others = ("nccl", "accumulate", "memcpy", "memset")
    earlier = (span for span in step if span.start < packs[-1].start)
    backward = [span for span in earlier if not any(name in span.name for name in others)]
    sends = [span for span in step if "nccl" in span.name and "Reduce" in span.name]
    return [
        record(device_name(), workload.name, "overlap", send.name, (send.end - send.start) / 1e6)
        | {
            "during": sum(send.start < span.start < send.end for span in backward),
            "after": sum(send.start < span.start for span in backward),
        }
        for send in sends
        if "AllReduce" not in send.name
    ]


def costs(plain: Path, with_nccl: Path, workload: Workload) -> list[Record]:
    """The median of rounds in which the builds take turns."""
    flags = FLAGS[workload.shape][0]
    rounds = [
        [
            run_finetune(plain, workload, "without nccl", flags=flags),
            run_finetune(with_nccl, workload, "alone", flags=flags),
            run_ranks(with_nccl, workload, 1, {}),
        ]
        for _ in range(ROUNDS)
    ]
    return [
        rows[0] | {"ms": statistics.median(row["ms"] for row in rows)}
        for rows in zip(*rounds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain", type=Path, help="the program, built with `cuda`")
    parser.add_argument("with_nccl", type=Path, help="the program, built with `nccl`")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    program = arguments.with_nccl

    records = costs(arguments.plain, program, MEDIUM)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.txt")
        tracing = {
            "CUDA_INJECTION64_PATH": str(build_tracer(Path(folder))),
            "TRACE_FILE": str(trace),
        }
        run_ranks(program, replace(MEDIUM, steps=3), 1, tracing)
        records += timeline(MEDIUM, last_step(trace))
        records.append(run_finetune(program, LARGE, "alone", flags=FLAGS[LARGE.shape][0]))
        records.append(run_ranks(program, LARGE, 1, tracing))
        records += timeline(LARGE, last_step(trace))
        records.append(run_finetune(program, SMALL, "alone", flags=FLAGS[SMALL.shape][0]))
        for size in (3, 2):
            records.append(run_ranks(program, SMALL, size, tracing))
        records += overlap(SMALL, last_step(trace))
    save(records, arguments.output)


if __name__ == "__main__":
    main()
