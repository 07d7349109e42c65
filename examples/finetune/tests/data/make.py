"""Makes this folder's tokenizer and models, and records transformers' losses on them.

python tests/data/make.py FINETUNE, where FINETUNE is the built program.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import copy, rmtree

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
PROOF = HERE.parent.parent / "proof"
SMALL = {
    "vocab_size": 288,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    # CUDA's attention kernels take no head smaller than 8.
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama3": {"model_type": "llama", "head_dim": 8, "rope_parameters": LLAMA3}
    | {"num_attention_heads": 4, "num_key_value_heads": 2}
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 5, "pad_token_id": 70},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7}
    | {"max_window_layers": 1, "hidden_act": "gelu_pytorch_tanh"},
}


def python(script, *arguments):
    subprocess.run([sys.executable, PROOF / script, *arguments], check=True)


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train([str(HERE / "text.txt")], trainer)
    tokenizer.save(str(HERE / "tokenizer.json"), pretty=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def curve(model, *flags):
    record = model.with_suffix(".record")
    flags += ("--sequence=32", "--lr=0.003", f"--model={model}", f"--record={record}")
    python("compare.py", sys.argv[1], HERE / "text.txt", *flags)
    return json.loads(record.read_text())["curves"]["f32"]


with tempfile.TemporaryDirectory() as name:
    work, curves = Path(name), {}
    save_tokenizer(work / "tokenizer")
    for family, fields in FAMILIES.items():
        config, model = work / f"{family}.json", work / family
        config.write_text(json.dumps(SMALL | fields))
        shards = ["--shard-size=16KB"] if family == "mistral" else []
        python("make_model.py", config, model, f"--tokenizer={work / 'tokenizer'}", *shards)
        rmtree(HERE / family, ignore_errors=True)
        (HERE / family).mkdir()
        for file in [model / "config.json", *model.glob("model*")]:
            copy(file, HERE / family)
        curves[family] = curve(model)
    curves["qwen2 lora"] = curve(work / "qwen2", "--lora=4")
(HERE / "losses.json").write_text(json.dumps(curves) + "\n")
