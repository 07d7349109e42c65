"""Times torch._grouped_mm and a loop of cuBLAS calls, on the groups that `cargo bench` timed."""

import time
from itertools import accumulate

import torch
from bursts import Run, in_bursts, replayed, sustained
from records import read_arguments, save


def contenders(sizes: list[int], k: int, n: int) -> dict[str, tuple[Run, Run]]:
    """Each one's forward, and its two gradients. Neither goes through autograd."""
    kind = {"dtype": torch.bfloat16, "device": "cuda"}
    x, dy = torch.randn(sum(sizes), k, **kind), torch.randn(sum(sizes), n, **kind)
    weight = torch.randn(len(sizes), n, k, **kind) * 0.02
    ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device="cuda")
    y, dx, dweight = torch.empty_like(dy), torch.empty_like(x), torch.empty_like(weight)
    by_rows = (rows.split(sizes) for rows in (x, y, dx, dy))
    groups = list(zip(*by_rows, weight, dweight, strict=True))

    def loop_forward() -> None:
        for x, y, _, _, weight, _ in groups:
            torch.mm(x, weight.T, out=y)

    def loop_backward() -> None:
        for x, _, dx, dy, weight, dweight in groups:
            torch.mm(dy, weight, out=dx)
            torch.mm(dy.T, x, out=dweight)

    return {
        "grouped_mm": (
            lambda: torch._grouped_mm(x, weight.mT, ends),
            lambda: (torch._grouped_mm(dy, weight, ends), torch._grouped_mm(dy.T, x, ends)),
        ),
        "replayed loop": (replayed(loop_forward), replayed(loop_backward)),
    }


def in_turn(first: Run, second: Run) -> Run:
    return lambda: (first(), second())


def main() -> None:
    our_records, output = read_arguments(__doc__)
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}; ms")
    records = []
    for ours in (r for r in our_records if "sizes" in r):
        for by, (forward, backward) in contenders(ours["sizes"], ours["k"], ours["n"]).items():
            both = in_turn(forward, backward)
            # The rest lets the clock recover from the last sustained run.
            time.sleep(0.3)
            times = {"forward": in_bursts(forward), "both": in_bursts(both)}
            for pass_name, ms in (times | {"sustained": sustained(both)}).items():
                labels = {"workload": ours["workload"], "by": by, "pass": pass_name}
                print(*(f"{label:16}" for label in labels.values()), f"{ms:9.4f}")
                records.append({**labels, "ms": round(ms, 4)})
    save(records, output)


if __name__ == "__main__":
    main()
