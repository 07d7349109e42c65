"""A training step in transformers: eager, compiled two ways, in FP8, and with Liger-Kernel."""

import gc
import importlib
import json
from collections.abc import Callable
from typing import Any

import torch
from measurements import Record
from step_workloads import UNTIMED_STEPS, Workload
from timer import repeat
from transformers import AutoConfig, AutoModelForCausalLM

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def eager(model: Any) -> Loss:
    return lambda inputs, targets: model(inputs, labels=inputs, shift_labels=targets).loss


def compiled_layers(model: Any) -> Loss:
    def head(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    for layer in model.model.layers:
        layer.compile(dynamic=False)
    loss = torch.compile(head, dynamic=False)
    return lambda inputs, targets: loss(model.model(inputs).last_hidden_state, targets)


def torchao_fp8(model: Any) -> Loss:
    importlib.import_module("torchao.float8").convert_to_float8_training(model.model)
    return compiled_layers(model)


def cuda_graphs(model: Any) -> Loss:
    whole: Loss = torch.compile(eager(model), mode="reduce-overhead", fullgraph=True, dynamic=False)
    return whole


# Liger-Kernel patches transformers for good, so it comes last.
PEERS = {
    "eager": eager,
    "compile": compiled_layers,
    "torchao": torchao_fp8,
    "graphs": cuda_graphs,
    "liger": eager,
}


def run_peer(workload: Workload, peer: str) -> Record:
    is_on_gpu = workload.device == "cuda"
    config = AutoConfig.for_model(**json.loads(workload.config.read_text()) | {"use_cache": False})
    if peer == "liger":
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{config.model_type}")()
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    left_over = torch.cuda.memory_allocated() if is_on_gpu else 0

    dtype = torch.bfloat16 if workload.dtype == "bf16" else torch.float32
    with torch.device(workload.device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    return time_steps(workload, peer, model, PEERS[peer](model.train()), left_over)


def time_steps(workload: Workload, by: str, model: Any, loss: Loss, left_over: int = 0) -> Record:
    """`left_over` is the memory of earlier runs."""
    is_on_gpu = workload.device == "cuda"
    tokens = torch.tensor(workload.tokens(), device=workload.device)
    inputs, targets = (part.view(workload.batch, -1).clone() for part in (tokens[:-1], tokens[1:]))
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True
    )

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        loss(inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    # The first step compiles and tunes. A graph allocates only in the second, which records it.
    repeat(step, 1)
    if is_on_gpu:
        torch.cuda.reset_peak_memory_stats()
    repeat(step, UNTIMED_STEPS - 1)
    speed = 1e3 * inputs.numel() / repeat(step, workload.steps)
    peak = torch.cuda.max_memory_allocated() - left_over if is_on_gpu else None
    return workload.record(by, speed, peak)
