"""Checkpoints with random weights, and a QLoRA step in PEFT with bitsandbytes and Liger-Kernel."""

import importlib
import json
import multiprocessing
import tempfile
from pathlib import Path

import torch
from measurements import Record
from safetensors.torch import save_file
from step_peers import eager, time_steps
from step_workloads import Workload
from transformers import AutoConfig, AutoModelForCausalLM

QUANTISATION = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def draw(config_file: Path, folder: Path, in_nf4: bool) -> None:
    fields = json.loads(config_file.read_text())
    with torch.device("cuda"):
        config = AutoConfig.for_model(**fields)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {name: weight.detach() for name, weight in model.named_parameters()}
    for name in [name for name in tensors if in_nf4 and name.endswith("_proj.weight")]:
        quantise = importlib.import_module("bitsandbytes.functional").quantize_4bit
        tensors[name], state = quantise(tensors[name], quant_type="nf4", compress_statistics=True)
        parts = state.as_dict(packed=True)
        tensors |= {f"{name}.{part}": value.clone() for part, value in parts.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # finetune then does without a tokenizer.
    fields |= {"tokens_are_bytes": True} | ({"quantization_config": QUANTISATION} if in_nf4 else {})
    (folder / "config.json").write_text(json.dumps(fields))


def write_checkpoint(config_file: Path, folder: Path, in_nf4: bool) -> None:
    """In a process of its own, which leaves nothing on the GPU."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(draw, (config_file, folder, in_nf4))


def run_qlora(workload: Workload) -> Record:
    peft = importlib.import_module("peft")
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(workload.config, Path(folder, "model"), in_nf4=True)
        model = AutoModelForCausalLM.from_pretrained(
            Path(folder, "model"), dtype=torch.bfloat16, device_map="cuda", use_cache=False
        )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return time_steps(workload, "peft qlora", model, eager(model.train()))
