"""Times Liger-Kernel on the losses of post-training that benches/post_training.rs has timed."""

import importlib.util
from collections.abc import Callable

import torch
from liger_kernel.ops import fused_linear_scaled_cross_entropy as scaled
from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction
from measurements import Record, read_arguments, save
from timer import in_bursts, measured

BETAS = {"linear_kl": 0.0, "linear_reverse_kl": 1.0, "linear_jensen_shannon": 0.5}
IGNORED = -100


def head(rows: int, width: int, vocab_size: int) -> list[torch.Tensor]:
    hidden = torch.randn(rows, width, dtype=torch.bfloat16, device="cuda")
    return [hidden, 0.02 * torch.randn(vocab_size, width, dtype=torch.bfloat16, device="cuda")]


def log_probs(student: list[torch.Tensor], has_entropy: bool) -> Callable[[], torch.Tensor]:
    targets = torch.randint(len(student[1]), (len(student[0]),), device="cuda")

    def loss() -> torch.Tensor:
        # Its Hopper kernels need the CuTe DSL, and its other path is chunked PyTorch.
        if importlib.util.find_spec("cutlass"):
            function = scaled.LigerFusedLinearScaledCrossEntropyFunction
            output = function.apply(*student, targets, return_entropy=has_entropy)
        else:
            function = scaled._FusedLinearPPOFallbackFunction
            output = function.apply(*student, targets, 1.0, IGNORED, has_entropy)
        return (output[1] - output[0] if has_entropy else -output).mean()

    return loss


def time_workload(workload: str) -> Record:
    kind, shape = workload.split()
    dims = [int(size) for size in shape.split("x")]
    student, teacher = head(*dims), head(*dims)
    trained = [part.requires_grad_() for part in student[: 1 if "frozen" in kind else 2]]

    def divergence() -> torch.Tensor:
        return LigerFusedLinearJSDFunction.apply(*student, *teacher, None, BETAS[kind])

    loss = divergence if kind in BETAS else log_probs(student, "entropy" in kind)

    def both() -> object:
        return torch.autograd.grad(loss(), trained)

    row = measured(workload, "liger", "graph", in_bursts(both))
    torch.cuda.reset_peak_memory_stats()
    known = torch.cuda.memory_allocated() + sum(part.nbytes for part in trained)
    both()
    return row | {"extra_bytes": torch.cuda.max_memory_allocated() - known}


def main() -> None:
    ours, output = read_arguments(__doc__)
    losses = [row["workload"] for row in ours if row["workload"].startswith("linear_")]
    save([time_workload(workload) for workload in losses], output)


if __name__ == "__main__":
    main()
