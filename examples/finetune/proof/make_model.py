"""Saves a model with new bf16 weights, which transformers draws for a configuration."""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--tokenizer", required=True, help="a Hugging Face name, or a folder")
    parser.add_argument("--shard-size", default="5GB")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(arguments.config.read_text()))
    model = AutoModelForCausalLM.from_config(config)
    # Biases of zero and norms of one would hide a mistake in either.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(arguments.output, max_shard_size=arguments.shard_size)
    AutoTokenizer.from_pretrained(arguments.tokenizer).save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
