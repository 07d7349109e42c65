"""What finetune does, in transformers."""

import math
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from batches import chat_sequences, packed, padded, text_sequences
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.core_model_loading import revert_weight_conversion

WEIGHT_DECAY, CLIP, VALIDATION = 0.01, 1.0, 4


@dataclass
class Run:
    model: str
    data: Path
    # With it, both files are conversations.
    eval_data: Path | None
    device: str
    steps: int
    batch: int
    sequence: int
    lr: float

    def __post_init__(self) -> None:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.model)
        if self.eval_data:
            training = chat_sequences(self.data, tokenizer)
            validation, least = chat_sequences(self.eval_data, tokenizer), 0
        else:
            whole = text_sequences(self.data, tokenizer, self.sequence)
            training, validation, least = whole[:-VALIDATION], whole[-VALIDATION:], self.sequence
        batches = islice(packed(training, self.batch * self.sequence, least), self.steps)
        self.batches = [padded(batch, self.device) for batch in batches]
        self.validation = padded(validation, self.device)

    def flags(self) -> list[str]:
        """For the same run in finetune."""
        names = ("data", "device", "steps", "batch", "sequence", "lr")
        held_out = (
            f"--eval-data={self.eval_data}" if self.eval_data else f"--validation={VALIDATION}"
        )
        fixed = [f"--weight-decay={WEIGHT_DECAY}", f"--clip={CLIP}", held_out]
        return [*(f"--{name}={getattr(self, name)}" for name in names), *fixed, "--in-order"]

    def load(self, folder: str | Path, dtype: torch.dtype) -> Any:
        """A whole model, or an adapter on this run's."""
        if Path(folder, "adapter_config.json").exists():
            base = self.load(self.model, dtype)
            return PeftModel.from_pretrained(base, folder, is_trainable=True)
        model, found = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        if any(found.values()):
            raise ValueError(f"{folder} does not fit its configuration: {found}")
        return model.to(self.device).train()

    def gradients(
        self, model: Any, loss_dtype: torch.dtype = torch.float64
    ) -> tuple[float, dict[str, torch.Tensor]]:
        """The first batch's loss, and its gradients under finetune's names.

        PyTorch's f32 cross entropy on the CPU alone puts errors of 1e-3 into a trained model's.
        """
        first = loss(model, self.batches[0], loss_dtype)
        first.backward()
        gradients = {
            name.removeprefix("base_model.model.").replace(".default.", "."): parameter.grad
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        # transformers stacks a layer's experts, and a checkpoint has each under its own name.
        has_experts = any(".experts." in name for name in gradients)
        return first.item(), revert_weight_conversion(
            model, gradients
        ) if has_experts else gradients

    def learning_rate(self, step: int) -> float:
        warmup = self.steps // 20
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def train(self, model: Any) -> list[float]:
        """AdamW updates f32 master weights, as in finetune, whatever the model's dtype."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        masters = [parameter.detach().float() for parameter in trained]
        groups = [
            {"params": [p for p in masters if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in masters if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer, losses = torch.optim.AdamW(groups), []
        for step in range(self.steps):
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate(step)
            value = loss(model, self.batches[step])
            for master, gradient in zip(masters, torch.autograd.grad(value, trained), strict=True):
                master.grad = gradient.float()
            torch.nn.utils.clip_grad_norm_(masters, CLIP)
            optimizer.step()
            for parameter, master in zip(trained, masters, strict=True):
                parameter.data.copy_(master)
            losses.append(value.item())
        return losses


def loss(model: Any, batch: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    inputs, targets = batch
    logits = model(inputs, use_cache=False).logits.to(dtype)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
