"""Times PyTorch eager, torch.compile and Liger-Kernel on the workloads of `--bench operators`."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch
from measurements import save
from timer import ON_GPU, Run, device_name, kernel_ms, measured, retain_freed_memory, steady
from torch import Tensor
from torch.nn import functional

EPS = 1e-5
WIDTH = 4096

Operator = Callable[..., Tensor | tuple[Tensor, ...]]
Shape = tuple[int, ...]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, EPS)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    def term(power: Tensor, k: int) -> Tensor:
        return weight[k] * power * torch.rsqrt(power.square().mean(-1, keepdim=True) + EPS)

    wide = x.float()
    return (term(wide**3, 0) + term(wide**2, 1) + term(wide, 2) + bias).to(x.dtype)


def poly_norm_mul(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return poly_norm(gate, weight, bias) * up


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def batch_norm(channels: int, train: bool, device: str) -> Operator:
    mean, variance = torch.zeros(channels, device=device), torch.ones(channels, device=device)
    # PyTorch wants its parameters in the dtype of the running statistics.
    return lambda x, w, b: functional.batch_norm(x, mean, variance, w.float(), b.float(), train)


def operators(rows: int, device: str) -> dict[str, tuple[Operator, list[Shape]]]:
    """Each under its name in `cargo bench`, with the shapes of its arguments."""
    x, column, image = (rows, WIDTH), (WIDTH,), [(rows // 256, 256, 64, 64), (256,), (256,)]
    vocab_size = rows + rows // 2
    ids = torch.randint(vocab_size, (rows,), device=device)
    gelu = partial(functional.gelu, approximate="tanh")
    return {
        "rms_norm": (rms_norm, [x, column]),
        "add_rms_norm": (add_rms_norm, [x, x, column]),
        "layer_norm": (layer_norm, [x, column, column]),
        "poly_norm": (poly_norm, [x, (3,), (1,)]),
        "poly_norm_mul": (poly_norm_mul, [x, x, (3,), (1,)]),
        "gelu": (lambda x: gelu(x), [x]),
        "gelu_erf": (lambda x: functional.gelu(x), [x]),
        "silu": (lambda x: functional.silu(x), [x]),
        "sigmoid": (lambda x: x.sigmoid(), [x]),
        "tanh": (lambda x: x.tanh(), [x]),
        "relu": (lambda x: x.relu(), [x]),
        "threshold": (lambda x: functional.threshold(x, 0.5, -3.0), [x]),
        "silu_mul": (lambda gate, up: functional.silu(gate) * up, [x, x]),
        "gelu_mul": (lambda gate, up: gelu(gate) * up, [x, x]),
        "gelu_mul with erf": (lambda gate, up: functional.gelu(gate) * up, [x, x]),
        "swiglu": (swiglu, [(rows, 2 * WIDTH)]),
        "dropout": (lambda x: functional.dropout(x, 0.1), [x]),
        "dropout with a mask": (lambda x: torch.native_dropout(x, 0.1, True)[0], [x]),
        "softmax": (lambda x: x.softmax(-1), [x]),
        "log_softmax": (lambda x: x.log_softmax(-1), [x]),
        "group_norm": (lambda x, w, b: functional.group_norm(x, 32, w, b, EPS), image),
        "batch_norm": (batch_norm(256, True, device), image),
        "batch_norm in evaluation": (batch_norm(256, False, device), image),
        "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), [x, (rows, 1)]),
        "embedding": (lambda table: functional.embedding(ids, table), [(vocab_size, WIDTH)]),
    }


def rare_operators(rows: int) -> dict[str, tuple[Operator, list[Shape]]]:
    """The same for the section `rare`."""
    x = (rows // 256, 256, 64, 64)
    return {
        "squared_relu": (lambda x: x.relu().square(), [x]),
        "relu6": (lambda x: functional.relu6(x), [x]),
        "hard_sigmoid": (lambda x: functional.hardsigmoid(x), [x]),
        "hard_swish": (lambda x: functional.hardswish(x), [x]),
        "mish": (lambda x: functional.mish(x), [x]),
        "elu": (lambda x: functional.elu(x, 0.75), [x]),
        "selu": (lambda x: functional.selu(x), [x]),
        "leaky_relu": (lambda x: functional.leaky_relu(x, 0.125), [x]),
        "softplus": (lambda x: functional.softplus(x), [x]),
        "log_sigmoid": (lambda x: functional.logsigmoid(x), [x]),
        "prelu": (lambda x, w: functional.prelu(x, w), [x, (256,)]),
        "prelu with one weight": (lambda x, w: functional.prelu(x, w), [x, (1,)]),
        "mse": (lambda x, t: functional.mse_loss(x, t), [x, x]),
        "huber": (lambda x, t: functional.huber_loss(x, t, delta=1.5), [x, x]),
        "binary_cross_entropy_with_logit": (
            lambda x, t: functional.binary_cross_entropy_with_logits(x, t),
            [x, x],
        ),
    }


def liger_operators() -> dict[str, Operator]:
    try:
        from liger_kernel.transformers import functional as liger  # noqa: PLC0415
    except ImportError:
        print("Liger-Kernel is not installed, so it is left out")
        return {}
    # Not in place: like the others, it must leave the incoming gradient alone.
    return {
        "rms_norm": partial(liger.liger_rms_norm, eps=EPS, in_place=False),
        "add_rms_norm": partial(liger.liger_fused_add_rms_norm, eps=EPS, in_place=False),
        "layer_norm": partial(liger.liger_layer_norm, eps=EPS),
        "poly_norm": lambda x, w, b: liger.liger_poly_norm(x, w, b[0], EPS, in_place=False),
        "softmax": liger.liger_softmax,
        "group_norm": lambda x, w, b: liger.liger_group_norm(x, w, b, 256, 32, EPS),
        # These two have no such option: their backward overwrites their inputs.
        "silu_mul": liger.liger_swiglu,
        "gelu_mul": liger.liger_geglu,
    }


def passes(operator: Operator, arguments: list[Tensor]) -> dict[str, Run]:
    outputs = operator(*arguments)
    dys = [torch.randn_like(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
    return {
        "forward": lambda: operator(*arguments),
        "both": lambda: torch.autograd.grad(operator(*arguments), arguments, dys),
    }


def runs(rare: bool) -> Iterator[tuple[tuple[str, str, str], Run]]:
    """Each thing to time, with its workload, its peer and its pass."""
    dtypes = {"bf16": torch.bfloat16} if ON_GPU else {"f32": torch.float32, "bf16": torch.bfloat16}
    rows, device = (32768, "cuda") if ON_GPU else (2048, "cpu")
    liger = liger_operators() if ON_GPU else {}
    every = (rare_operators(rows) if rare else operators(rows, device)).items()
    for (dtype_name, dtype), (name, (operator, shapes)) in product(dtypes.items(), every):
        arguments = [torch.randn(s, dtype=dtype, device=device).requires_grad_() for s in shapes]
        shape = "x".join(map(str, shapes[0] if len(shapes[0]) == 4 else (rows, WIDTH)))
        workload = "/".join(["rare" if rare else "main", dtype_name, shape, name])
        peers = {"eager": operator, "compile": torch.compile(operator, dynamic=False)}
        if name in liger:
            peers["liger"] = liger[name]
        for peer, function in peers.items():
            for pass_name, run in passes(function, arguments).items():
                yield (workload, peer, pass_name), run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--rare", action="store_true", help="the less common operators instead")
    options = parser.parse_args()
    retain_freed_memory()
    print(f"PyTorch {torch.__version__}, {device_name()}")
    timed = [(measured(*labels, steady(run)), run) for labels, run in runs(options.rare)]
    records = [r | {"kernel_ms": round(kernel_ms(run), 5)} if ON_GPU else r for r, run in timed]
    save(records, options.output)


if __name__ == "__main__":
    main()
