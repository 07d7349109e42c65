"""Checks that PEFT, on bitsandbytes' own quantised base, has the model that QLoRA trained.

It compares the validation loss with finetune's, and the logits with those of the merged model.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    held_out = tokenizer(arguments.text.read_text()[-2000:], return_tensors="pt").input_ids[:, :128]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "held.jsonl").write_text(json.dumps({"input_ids": held_out[0].tolist()}))
        flags = [f"--model={arguments.model}", f"--data={arguments.text}", "--device=cpu"]
        flags += [f"--eval-data={folder}/held.jsonl", f"--report={folder}/report.json"]
        flags += ["--lora=8", "--quantize=nf4", "--steps=10", "--batch=2", "--sequence=128"]
        flags += ["--sample=0", "--merge", f"--output={folder}/adapter"]
        subprocess.run([arguments.finetune.resolve(), *flags], check=True)
        (_, before), (_, after) = json.loads((folder / "report.json").read_text())[
            "validation_losses"
        ]

        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        base = AutoModelForCausalLM.from_pretrained(
            arguments.model, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
        )
        # In evaluation mode bitsandbytes may multiply in bf16 on the CPU.
        adapted = PeftModel.from_pretrained(base, folder / "adapter").train()
        merged = AutoModelForCausalLM.from_pretrained(
            folder / "adapter/merged", dtype=torch.float32
        )
        with torch.no_grad():
            theirs, of_merged = adapted(held_out, labels=held_out), merged(held_out).logits

    loss_error = abs(theirs.loss.item() / after - 1)
    logits_error = ((of_merged - theirs.logits).norm() / theirs.logits.norm()).item()
    print(f"validation loss {before:.4f} to {after:.4f}; PEFT's differs by {loss_error:.1e}")
    print(f"the logits of the merged bf16 model differ by {logits_error:.1e}")
    if loss_error > 1e-4 or logits_error > 0.02:
        raise SystemExit("they do not agree")


if __name__ == "__main__":
    main()
