"""Times PyTorch and Liger-Kernel on the workloads that `cargo bench --bench training` timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from measurements import by_workload, read_arguments, save
from timer import (
    ON_GPU,
    Run,
    device_name,
    in_bursts,
    kernel_ms,
    measured,
    replayed,
    retain_freed_memory,
    sustained,
)
from torch import Tensor
from torch.nn import functional

DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)

# Who runs it, which pass it is, and the pass.
Contenders = Iterator[tuple[str, str, Run]]


def random(*shape: int, std: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=DTYPE, device=DEVICE) * std).requires_grad_()


def passes(by: str, function: Callable[..., Tensor], *inputs: Tensor) -> Contenders:
    dy = torch.randn_like(function(*inputs))
    yield by, "forward", lambda: function(*inputs)
    yield by, "both", lambda: torch.autograd.grad(function(*inputs), inputs, dy)


def eager_and_compiled(function: Callable[..., Tensor], *inputs: Tensor) -> Contenders:
    # After eight shapes, PyTorch would silently stop compiling a function.
    torch.compiler.reset()
    yield from passes("eager", function, *inputs)
    if ON_GPU:
        yield from passes("compile", torch.compile(function, dynamic=False), *inputs)


def liger() -> Any:
    try:
        from liger_kernel.transformers import functional as functions  # noqa: PLC0415
    except ImportError:
        return None
    return functions if ON_GPU else None


def rope(batch: int, heads: int, positions: int, width: int) -> Contenders:
    cos, sin = (random(positions, width // 2).detach().float() for _ in range(2))

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)

    return eager_and_compiled(rotate, random(batch, heads, positions, width))


def cross_entropy(rows: int, classes: int) -> Contenders:
    logits, targets = random(rows, classes), torch.randint(classes, (rows,), device=DEVICE)
    yield from eager_and_compiled(lambda x: functional.cross_entropy(x, targets), logits)
    if functions := liger():
        # It overwrites the logits with their gradient.
        yield from passes("liger", lambda x: functions.liger_cross_entropy(x, targets), logits)


def linear(has_bias: bool, rows: int, inputs: int, outputs: int) -> Contenders:
    x, weight, dy = random(rows, inputs), random(outputs, inputs, std=0.02), random(rows, outputs)
    bias = [random(outputs)] if has_bias else []
    yield from passes("eager", functional.linear, x, weight, *bias)

    def by_hand(with_backward: bool) -> object:
        with torch.no_grad():
            y = functional.linear(x, weight, *bias)
            return with_backward and (y, dy @ weight, dy.T @ x, has_bias and dy.sum(0))

    if ON_GPU:
        yield "replayed", "forward", replayed(lambda: by_hand(False))
        yield "replayed", "both", replayed(lambda: by_hand(True))


def lora_linear(rows: int, inputs: int, outputs: int, rank: int) -> Contenders:
    weight = random(outputs, inputs, std=0.02).detach()
    a, b = (random(*s, std=0.02).detach().float() for s in [(rank, inputs), (outputs, rank)])

    def adapted(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x @ weight.T + x @ a.to(x.dtype).T @ b.to(x.dtype).T * 2.0

    return eager_and_compiled(adapted, random(rows, inputs), a.requires_grad_(), b.requires_grad_())


def linear_cross_entropy(rows: int, width: int, vocab_size: int) -> Contenders:
    inputs = random(rows, width), random(vocab_size, width, std=0.02)
    targets = torch.randint(vocab_size, (rows,), device=DEVICE)
    whole = eager_and_compiled(lambda h, w: functional.cross_entropy(h @ w.T, targets), *inputs)
    yield from ((by, "both", run) for by, name, run in whole if name != "forward")
    if functions := liger():
        fused = functions.liger_fused_linear_cross_entropy
        yield "liger", "both", lambda: torch.autograd.grad(fused(*inputs, targets), inputs)


def adamw(lengths: list[int], dtype: torch.dtype) -> Contenders:
    """Its moments have the parameters' dtype, so it moves 7 times their bytes."""
    parameters = [random(n, std=0.02).detach().to(dtype).requires_grad_() for n in lengths]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) * 0.02
    optimizer = torch.optim.AdamW(parameters, fused=True, capturable=ON_GPU)

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    for name, run in {"step": optimizer.step, "clipped step": clipped}.items():
        yield "eager", name, run
        if ON_GPU:
            yield "replayed", name, replayed(run)


def contenders(ours: dict[str, Any]) -> Contenders:
    kind, _, shape = ours["workload"].rpartition(" ")
    dims = [int(size) for size in shape.split("x") if kind]
    kinds: dict[str, Callable[..., Contenders]] = {
        "rope": rope,
        "cross_entropy": cross_entropy,
        "linear": partial(linear, True),
        "linear without a bias": partial(linear, False),
        "lora_linear": lora_linear,
        "linear_cross_entropy": linear_cross_entropy,
        "adamw, f32": lambda *_: adamw(ours["lengths"], torch.float32),
        "adamw, bf16": lambda *_: adamw(ours["lengths"], torch.bfloat16),
    }
    return kinds[kind](*dims) if kind in kinds else iter([])


def main() -> None:
    our_records, output = read_arguments(__doc__)
    retain_freed_memory()
    print(f"PyTorch {torch.__version__}, {device_name()}")
    workloads = by_workload(our_records).values()
    times: dict[tuple[str, str, str], float] = {}
    for ours in workloads:
        for by, pass_name, run in contenders(ours):
            times[ours["workload"], by, pass_name] = in_bursts(run)
            if ON_GPU and pass_name.endswith("step"):
                times[ours["workload"], by, f"sustained {pass_name}"] = sustained(run)
    # Short passes that are not replayed get their kernels' time if that is less.
    for ours in workloads:
        if ON_GPU and ours["workload"].startswith(("rope", "cross_entropy", "lora")):
            for by, pass_name, run in contenders(ours):
                key = ours["workload"], by, pass_name
                run()
                times[key] = min(times[key], kernel_ms(run))
    save([measured(*labels, ms) for labels, ms in times.items()], output)


if __name__ == "__main__":
    main()
