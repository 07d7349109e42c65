"""One run from scratch on the bytes of a text, in examples/finetune or in PyTorch."""

import functools
import importlib
import json
import math
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from step_peers import Loss, cuda_graphs
from step_workloads import UNTIMED_STEPS
from transformers import AutoConfig, AutoModelForCausalLM

WEIGHT_DECAY, CLIP, VALIDATIONS = 0.1, 1.0, 20

# The time of a step in ms, and validation losses with the steps before each.
Curve = tuple[float, list[tuple[int, float]]]


@functools.cache
def compiled(config_file: Path, device: str, in_fp8: bool) -> tuple[Any, Loss, dict[str, Any]]:
    """A model, its loss and its first weights. Runs share them, since compiling takes a while."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(config_file.read_text()), use_cache=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(device)
    if in_fp8:
        importlib.import_module("torchao.float8").convert_to_float8_training(model.model)
    loss = torch.autocast(device, torch.bfloat16, device == "cuda")(cuda_graphs(model))
    return model, loss, {name: value.clone() for name, value in model.state_dict().items()}


@dataclass(frozen=True)
class Run:
    config: Path
    # It has training.txt and validation.txt, which both sides read in order.
    folder: Path
    device: str
    steps: int
    batch: int
    sequence: int
    lr: float
    has_muon: bool
    # The format of the gradients, if products are in FP8.
    fp8: str | None
    # The precision of the optimizer's state, which only finetune has a choice of.
    state: str = "f32"

    @property
    def period(self) -> int:
        return max(self.steps // VALIDATIONS, 1)

    def in_finetune(self, program: Path) -> Curve:
        report = self.folder / "report.json"
        flags = [
            f"--{name}={getattr(self, name)}"
            for name in ("device", "steps", "batch", "sequence", "lr")
        ]
        flags += [f"--model={self.config}", "--random-init", "--in-order", "--sample=0"]
        flags += [f"--data={self.folder}/training.txt", f"--eval-data={self.folder}/validation.txt"]
        flags += [f"--weight-decay={WEIGHT_DECAY}", f"--clip={CLIP}", f"--eval-every={self.period}"]
        flags += [f"--report={report}", f"--optimizer={'muon' if self.has_muon else 'adamw'}"]
        flags += [f"--optimizer-state={self.state}"]
        flags += ["--fp8", f"--fp8-gradients={self.fp8}"] if self.fp8 else []
        done = subprocess.run([program.resolve(), *flags], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        figures = json.loads(report.read_text())
        ms = 1e3 * self.batch * self.sequence / figures["tokens_per_second"]
        return ms, [(step, loss) for step, loss in figures["validation_losses"]]

    def batches(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        tokens = torch.frombuffer(bytearray((self.folder / name).read_bytes()), dtype=torch.uint8)
        tokens = tokens.to(self.device).long()
        inputs, targets = (
            part.view(-1, self.batch, self.sequence) for part in (tokens[:-1], tokens[1:])
        )
        return [(x.clone(), y.clone()) for x, y in zip(inputs, targets, strict=True)]

    def optimizers(self, model: Any) -> list[Any]:
        hidden = (
            [p for p in model.model.layers.parameters() if p.ndim == 2] if self.has_muon else []
        )
        rest = [p for p in model.parameters() if all(p is not other for other in hidden)]
        groups = [
            {"params": [p for p in rest if p.ndim == 2], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in rest if p.ndim == 1], "weight_decay": 0.0},
        ]
        found = [torch.optim.AdamW(groups, fused=True)]
        if hidden:
            settings = {"weight_decay": WEIGHT_DECAY, "adjust_lr_fn": "match_rms_adamw"}
            found.append(torch.optim.Muon(hidden, **settings))
        return found

    def learning_rate(self, step: int) -> float:
        warmup = self.steps // 20
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def in_pytorch(self) -> Curve:
        """One compiled CUDA graph. Autocast's f32 weights stand for finetune's master weights."""
        is_on_gpu = self.device == "cuda"
        model, loss, first_weights = compiled(self.config, self.device, self.fp8 is not None)
        model.load_state_dict(first_weights)
        optimizers, held_out = self.optimizers(model), self.batches("validation.txt")

        def now() -> float:
            if is_on_gpu:
                torch.cuda.synchronize()
            return time.perf_counter()

        def validate() -> float:
            """It runs eagerly, which spares a second compilation."""
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                return sum(float(loss(*batch).item()) for batch in held_out) / len(held_out)

        losses, untimed, start = [(0, validate())], 0.0, 0.0
        for step, batch in enumerate(self.batches("training.txt")):
            if step == UNTIMED_STEPS:
                untimed, start = 0.0, now()
            torch.compiler.cudagraph_mark_step_begin()
            loss(*batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = self.learning_rate(step)
                optimizer.step()
                optimizer.zero_grad()
            if (step + 1) % self.period == 0 or step + 1 == self.steps:
                paused = now()
                losses.append((step + 1, validate()))
                untimed += now() - paused
        return 1e3 * (now() - start - untimed) / (self.steps - UNTIMED_STEPS), losses
