"""Times PyTorch, eager and in NCHW, on the workloads that `cargo bench --bench conv` timed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from measurements import Record, by_workload, read_arguments, save
from timer import ON_GPU, device_name, in_bursts, measured, replayed, retain_freed_memory, steady
from torch.nn import functional

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

Function = Callable[..., torch.Tensor]


def convolution(row: Record) -> Function:
    kind = "conv_transpose" if row["transposed"] else "conv"
    function = getattr(functional, f"{kind}{len(row['shapes'][0]) - 2}d")
    return partial(function, stride=row["stride"], padding=row["padding"], groups=row["groups"])


def pooling(what: str, row: Record) -> Function:
    kind, setting, *rest = what.split()
    size = row["shapes"][1][2:]
    if kind in ("max", "average"):
        kernel, stride = map(int, setting.split("/"))
        function = getattr(functional, f"{'max' if kind == 'max' else 'avg'}_pool{len(size)}d")
        padding = 0 if "unpadded" in rest else (kernel - 1) // 2
        return partial(function, kernel_size=kernel, stride=stride, padding=padding)
    if kind == "adaptive":
        return partial(functional.adaptive_avg_pool2d, output_size=size)
    mode = "bilinear" if (kind, len(size)) == ("linear", 2) else kind
    return partial(functional.interpolate, size=size, mode=mode)


def measure(workload: str, row: Record) -> Iterator[Record]:
    family, dtype, _, what = workload.split(", ")
    is_pool = family == "pool"
    function = pooling(what, row) if is_pool else convolution(row)
    draw = partial(torch.randn, device="cuda" if ON_GPU else "cpu", dtype=DTYPES[dtype])
    arguments = [draw(shape) for shape in row["shapes"][: 1 if is_pool else None]]
    dy, frozen = torch.randn_like(function(*arguments)), int(row.get("is_first", False))

    def both() -> object:
        # Fresh leaves, so that a captured backward pass stays on its own stream.
        leaves = [t.detach().requires_grad_() for t in arguments[frozen:]]
        gradients = torch.autograd.grad(function(*arguments[:frozen], *leaves), leaves, dy)
        # A global average gives a broadcast view, which the next layer would pay for.
        return [gradient.contiguous() for gradient in gradients]

    for name, eager in {"forward": lambda: function(*arguments), "both": both}.items():
        # A graph leaves Python's time out.
        run = replayed(eager) if ON_GPU else eager
        yield measured(workload, "torch", name, steady(run) if is_pool else in_bursts(run))


def main() -> None:
    ours, output = read_arguments(__doc__)
    retain_freed_memory()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, {device_name()}")
    rows = by_workload([row for row in ours if "shapes" in row])
    save([record for item in rows.items() for record in measure(*item)], output)


if __name__ == "__main__":
    main()
