"""Times PyTorch's backends on the workloads that `cargo bench --bench attention` timed."""

from collections.abc import Iterator

import torch
from measurements import Record, by_workload, matching, read_arguments, save
from timer import (
    ON_GPU,
    Run,
    device_name,
    in_bursts,
    measured,
    replayed,
    retain_freed_memory,
    sustained,
)
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def backends(dtype: str) -> dict[str, SDPBackend]:
    if not ON_GPU:
        return {"flash": SDPBackend.FLASH_ATTENTION}
    if dtype == "f32":
        return {"efficient": SDPBackend.EFFICIENT_ATTENTION}
    return {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def passes(kind: str, dtype: str, dims: str) -> tuple[Run, Run]:
    batch, tokens, heads, kv_heads, size = map(int, dims.split("x"))
    # PyTorch's f32 kernel takes no grouped heads, so it gets k and v already repeated.
    kv_heads = heads if ON_GPU and dtype == "f32" else kv_heads
    q, k, v, dy = (
        torch.randn(batch, tokens, count, size, device="cuda" if ON_GPU else "cpu")
        .to(DTYPES[dtype])
        .transpose(1, 2)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    def attend() -> tuple[torch.Tensor, list[torch.Tensor]]:
        # Fresh leaves, so that a captured backward pass stays on its own stream.
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        y = functional.scaled_dot_product_attention(
            *leaves, is_causal=kind == "causal", enable_gqa=heads != kv_heads
        )
        return y, leaves

    return attend, lambda: torch.autograd.grad(*attend(), dy)


def peak_bytes(run: Run) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return int(torch.cuda.max_memory_allocated() - before)


def measure(workload: str, also_sustained: bool) -> Iterator[Record]:
    kind, dtype, dims = workload.split()
    forward, both = passes(kind, dtype, dims)
    for by, backend in backends(dtype).items():
        with sdpa_kernel(backend):
            try:
                both()
            except RuntimeError as error:
                print(f"{workload}: {by} does not run it: {str(error).splitlines()[0]}")
                continue
            facts = {"peak_bytes": peak_bytes(both) if ON_GPU else None}
            for name, eager in {"forward": forward, "both": both}.items():
                # A graph leaves Python's time out.
                run = replayed(eager) if ON_GPU else eager
                yield measured(workload, by, name, in_bursts(run)) | facts
                if name == "both" and also_sustained:
                    yield measured(workload, by, "sustained", sustained(run)) | facts


def main() -> None:
    ours, output = read_arguments(__doc__)
    retain_freed_memory()
    print(f"PyTorch {torch.__version__}, {device_name()}")
    records: list[Record] = []
    for workload in by_workload(ours):
        if workload.startswith(("causal", "full")):
            our_passes = [r["pass"] for r in matching(ours, workload=workload)]
            records += measure(workload, "sustained" in our_passes)
    save(records, output)


if __name__ == "__main__":
    main()
