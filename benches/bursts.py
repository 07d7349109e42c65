"""Times short bursts after a rest, and sustained runs, as common/bursts.rs does."""

import math
import statistics
import time
from collections.abc import Callable

import torch

Run = Callable[[], object]

BURST_MS, REST_MS, ROUNDS, SUSTAINED_MS = 5, 20, 15, 1000


def repeat(run: Run, times: int) -> float:
    """In ms for each."""
    start = time.perf_counter()
    for _ in range(times):
        run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / times


def in_bursts(run: Run) -> float:
    repeat(run, 1)
    times, samples = math.ceil(BURST_MS / repeat(run, 1)), []
    for _ in range(ROUNDS):
        time.sleep(REST_MS / 1e3)
        samples.append(repeat(run, times))
    return statistics.median(samples)


def sustained(run: Run) -> float:
    times = math.ceil(SUSTAINED_MS / repeat(run, 2))
    repeat(run, times)
    return repeat(run, times)


def replayed(run: Run) -> Run:
    """As a CUDA graph, which leaves Python and the gaps between launches out."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    replay: Run = graph.replay
    return replay
