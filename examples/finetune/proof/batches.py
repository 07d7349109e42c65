"""The batches that finetune makes with --in-order, from transformers' own tokens."""

import json
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

IGNORED = -100

# Inputs, and the target that follows each.
Sequence = tuple[list[int], list[int]]


def text_sequences(path: Path, tokenizer: Any, length: int) -> list[Sequence]:
    text = path.read_text().removesuffix("\n") + "\n"
    tokens = tokenizer(text, verbose=False).input_ids
    inputs, targets = tokens[:-1], tokens[1:]
    starts = range(0, len(inputs), length)
    return [(inputs[i : i + length], targets[i : i + length]) for i in starts]


def chat_sequences(path: Path, tokenizer: Any) -> list[Sequence]:
    """A turn is learned from the end of its generation prompt, as TRL learns a completion."""

    def encode(messages: list[Any], prompts: bool = False) -> list[int]:
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=prompts)
        return list(encoded["input_ids"])

    sequences = []
    for line in path.read_text().splitlines():
        messages = json.loads(line)["messages"]
        tokens = encode(messages)
        labels = [IGNORED] * len(tokens)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                turn = slice(
                    len(encode(messages[:index], True)), len(encode(messages[: index + 1]))
                )
                labels[turn] = tokens[turn]
        sequences.append((tokens[:-1], labels[1:]))
    return sequences


def packed(sequences: list[Sequence], capacity: int, least: int) -> Iterator[list[Sequence]]:
    """As many as fit, epoch after epoch. Each takes at least `least` of the `capacity` tokens."""
    batch: list[Sequence] = []
    room = capacity
    for sequence in cycle(sequences):
        length = max(len(sequence[0]), least)
        if length > room:
            yield batch
            batch, room = [], capacity
        batch.append(sequence)
        room -= length


def padded(sequences: list[Sequence], device: str) -> torch.Tensor:
    """A row for each, so that none sees another. Padding on the right needs no attention mask."""
    width = max(len(inputs) for inputs, _ in sequences)
    rows = [
        [inputs + [0] * (width - len(inputs)), targets + [IGNORED] * (width - len(targets))]
        for inputs, targets in sequences
    ]
    return torch.tensor(rows, device=device).transpose(0, 1)
