"""The peers' one timer, with the paces of tests/testkit/src/timer.rs. Times are in ms."""

import ctypes
import math
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from measurements import Record, record

Run = Callable[[], object]

ON_GPU = torch.cuda.is_available()
REST_MS, RECOVERY_MS = 20, 300


def repeat(run: Run, calls: int) -> float:
    """The mean of that many calls on end."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def median(run: Run, samples: int, sample_ms: float, warm_up_ms: float, rest_ms: float) -> float:
    # The first call loads kernels and grows the memory pool.
    repeat(run, 1)
    call_ms = repeat(run, 1)
    if warm_up_ms:
        call_ms = repeat(run, math.ceil(warm_up_ms / call_ms))
    times = []
    for _ in range(samples):
        time.sleep(rest_ms / 1e3)
        times.append(repeat(run, math.ceil(sample_ms / call_ms)))
    return statistics.median(times)


def steady(run: Run) -> float:
    return median(run, 10, 20, 50, 0) if ON_GPU else median(run, 10, 50, 125, 0)


def in_bursts(run: Run) -> float:
    return median(run, 15, 5, 0, REST_MS)


def sustained(run: Run) -> float:
    ms = median(run, 10, 100, 1000, 0)
    # The clock needs a rest before the next burst.
    time.sleep(RECOVERY_MS / 1e3)
    return ms


def kernel_ms(run: Run, calls: int = 10) -> float:
    """The time inside GPU kernels alone. The profiler slows every later launch, so call it last."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
    microseconds: float = sum(event.self_device_time_total for event in profile.key_averages())
    return microseconds / 1e3 / calls


def replayed(run: Run) -> Run:
    """As a CUDA graph, which leaves Python and the gaps between launches out."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    replay: Run = graph.replay
    return replay


def retain_freed_memory() -> None:
    """Gives PyTorch the allocator settings that `cargo bench` has on the CPU."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)


def device_name(on_gpu: bool = ON_GPU) -> str:
    if on_gpu:
        return str(torch.cuda.get_device_name())
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {torch.get_num_threads()} threads"


def measured(workload: str, by: str, pass_name: str, ms: float) -> Record:
    """Prints a time, and makes its row."""
    print(f"{workload:52} {by:14} {pass_name:24} {ms:10.4f} ms", flush=True)
    return record(device_name(), workload, by, pass_name, ms)
