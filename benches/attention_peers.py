"""Times PyTorch's backends on the workloads that `cargo bench --bench attention` timed."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from bursts import Run, in_bursts, replayed, sustained
from peers import retain_freed_memory
from records import read_arguments, save
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

ON_GPU = torch.cuda.is_available()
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


def measure(workload: str, our_passes: list[str]) -> Iterator[dict[str, Any]]:
    kind, dtype, dims = workload.split()
    forward, both = passes(kind, dtype, dims)
    runs = {"forward": forward, "both": both, "with backward": both}
    for by, backend in backends(dtype).items():
        # The rest lets the clock recover from the last workload.
        time.sleep(0.3)
        with sdpa_kernel(backend):
            try:
                both()
            except RuntimeError as error:
                print(f"{workload}: {by} does not run it: {str(error).splitlines()[0]}")
                continue
            facts = {"workload": workload, "by": by}
            if ON_GPU:
                yield facts | {"peak_bytes": peak_bytes(both)}
            for name in filter(runs.__contains__, our_passes):
                # A graph leaves Python's time out.
                run = replayed(runs[name]) if ON_GPU else runs[name]
                yield facts | {"pass": name, "ms": round(in_bursts(run), 4)}
                if name == "both":
                    yield facts | {"pass": "sustained", "ms": round(sustained(run), 4)}


def main() -> None:
    our_records, output = read_arguments(__doc__)
    retain_freed_memory()
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name() if ON_GPU else 'CPU'}; ms")
    workloads: dict[str, list[str]] = {}
    for ours in our_records:
        if "ms" in ours and ours["workload"].startswith(("causal", "full")):
            workloads.setdefault(ours["workload"], []).append(ours["pass"])
    records = []
    for workload, our_passes in workloads.items():
        for record in measure(workload, our_passes):
            print(*record.values())
            records.append(record)
    save(records, output)


if __name__ == "__main__":
    main()
