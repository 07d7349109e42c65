"""Times torch._grouped_mm and a loop of cuBLAS calls, on the groups that `cargo bench` timed."""

from itertools import accumulate

import torch
from measurements import by_workload, read_arguments, save
from timer import Run, device_name, in_bursts, measured, replayed, sustained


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
    print(f"PyTorch {torch.__version__}, {device_name()}")
    records = []
    for name, ours in by_workload([r for r in our_records if "sizes" in r]).items():
        for by, (forward, backward) in contenders(ours["sizes"], ours["k"], ours["n"]).items():
            both = in_turn(forward, backward)
            records.append(measured(name, by, "forward", in_bursts(forward)))
            records.append(measured(name, by, "both", in_bursts(both)))
            records.append(measured(name, by, "sustained", sustained(both)))
    save(records, output)


if __name__ == "__main__":
    main()
