"""Times PyTorch's training step, eager and compiled, on what `cargo bench --bench models` timed.

On a GPU each runs in a process of its own. They compile side by side, since that takes the host a
while, and are then timed one at a time.
"""

import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier
from typing import Any

import torch
import transformers
from measurements import Record, read_arguments, save
from timer import ON_GPU, Run, device_name, measured, retain_freed_memory, sustained
from torch.nn.functional import cross_entropy

TIMM_NAMES = {
    "ViT-B/16": "vit_base_patch16_224",
    "ResNet-50": "resnet50",
    "ConvNeXt-T": "convnext_tiny",
    "ConvNeXt-V2-T": "convnextv2_tiny",
}
# A model, the parts of it to compile, and its loss.
Workload = tuple[Any, list[Any], Callable[[], torch.Tensor]]


def decoder(ids: torch.Tensor, is_compiled: bool) -> Workload:
    sizes = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864}
    heads = {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    model = transformers.Qwen2ForCausalLM(config)

    def eager_head(hidden: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model.lm_head(hidden).float().flatten(0, 1), ids.flatten())

    head = torch.compile(eager_head, dynamic=False) if is_compiled else eager_head
    return model, list(model.model.layers), lambda: head(model.model(ids).last_hidden_state)


def encoder(ids: torch.Tensor, layers: int, hidden: int) -> Workload:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.BertModel(config, False)
    return model, list(model.encoder.layer), lambda: model(ids).last_hidden_state.square().mean()


def whisper(ids: torch.Tensor) -> Workload:
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    mel = torch.randn(len(ids), 80, 3000)

    def loss() -> torch.Tensor:
        logits = model(mel, decoder_input_ids=ids, use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1), ids.flatten())

    return model, [], loss


def t5(ids: torch.Tensor) -> Workload:
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(dropout_rate=0.0))

    def loss() -> torch.Tensor:
        encoded = model.encoder(ids).last_hidden_state
        hidden = model.decoder(ids, encoder_hidden_states=encoded, use_cache=False)[0]
        return cross_entropy(model.lm_head(hidden[:, -1]), ids[:, 0])

    return model, [], loss


def classifier(name: str, batch: int, is_compiled: bool) -> Workload:
    labels = torch.zeros(batch, dtype=torch.long)
    images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    if not ON_GPU:
        vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        return vit, [], lambda: cross_entropy(vit(images).logits, labels)
    # Only a GPU run needs timm, and with it torchvision.
    model = importlib.import_module("timm").create_model(TIMM_NAMES[name])
    if is_compiled:
        model = model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    parts = list(model.blocks) if name == "ViT-B/16" else [model]
    return model, parts, lambda: cross_entropy(model(images), labels)


def build(row: Record, is_compiled: bool) -> Run:
    name, (batch, tokens) = row["workload"], row["shape"]
    with torch.device("cuda" if ON_GPU else "cpu"):
        ids = (torch.arange(batch * tokens) * 7919 % 30000).view(batch, tokens)
        builders: dict[str, Callable[[], Workload]] = {
            "Qwen2.5-0.5B": lambda: decoder(ids, is_compiled),
            "BERT-base": lambda: encoder(ids, 12, 768),
            "MiniLM-L6": lambda: encoder(ids, 6, 384),
            "Whisper-tiny": lambda: whisper(ids),
            "T5-small": lambda: t5(ids),
        }
        model, parts, loss = builders.get(name, lambda: classifier(name, batch, is_compiled))()
    # candle's ResNet normalises with its running statistics, also while it trains.
    model.to(torch.bfloat16 if ON_GPU else torch.float32).train(name != "ResNet-50")
    for part in parts if is_compiled else []:
        part.compile(dynamic=False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def warmed_up(row: Record, is_compiled: bool) -> Run:
    step = build(row, is_compiled)
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return step


def on_gpu(row: Record, by: str, warm: Barrier, turn: AbstractContextManager[Any]) -> Record:
    torch.backends.cudnn.benchmark = True
    try:
        compiled = warmed_up(row, True) if by == "compile" else None
    finally:
        warm.wait()
    with turn:
        step = compiled or warmed_up(row, False)
        torch.cuda.reset_peak_memory_stats()
        result = measured(row["workload"], by, "step", sustained(step))
        result["peak_bytes"] = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
    return result


def main() -> None:
    ours, output = read_arguments(__doc__)
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}, {device_name()}")
    if not ON_GPU:
        retain_freed_memory()
        times = ((row["workload"], sustained(build(row, False))) for row in ours)
        return save([measured(name, "eager", "step", ms) for name, ms in times], output)
    jobs = [(row, by) for row in ours for by in ("eager", "compile")]
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(jobs), spawn) as pool:
        warm, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(on_gpu, row, by, warm, turn) for row, by in jobs]
        return save([future.result() for future in futures], output)


if __name__ == "__main__":
    main()
