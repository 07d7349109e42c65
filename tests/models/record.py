"""Records PyTorch's f64 gradients of four pretrained models, for `pretrained FOLDER`."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch.nn import functional as f


def resnet18(w, batch):
    """timm's, with running statistics as in candle's."""

    def layer(x, conv, norm, stride=1):
        weight = w[f"{conv}.weight"]
        fields = (
            w[f"{norm}.{field}"] for field in ("running_mean", "running_var", "weight", "bias")
        )
        return f.batch_norm(f.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *fields)

    x = f.max_pool2d(layer(batch["inputs"], "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        stride = 1 + (f"{block}.downsample.0.weight" in w)
        y = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def with_weights(model, weights):
    """Ties each parameter to the checkpoint's tensor of the same values, whatever its name."""
    model = model.double().eval()
    for name, parameter in list(model.named_parameters()):
        same = [w for w in weights.values() if w.shape == parameter.shape and w.equal(parameter)]
        if len(same) == 1:
            owner, field = name.rpartition(".")[::2]
            setattr(model.get_submodule(owner), field, same[0])
        else:
            assert "pooler" in name, name
    return model


def vit(w, batch):
    model = transformers.ViTForImageClassification.from_pretrained(MODELS["vit"][0])
    return with_weights(model, w)(batch["inputs"]).logits


def minilm(w, batch):
    model = with_weights(transformers.BertModel.from_pretrained(MODELS["minilm"][0]), w)
    hidden = model(batch["inputs"], batch["mask"]).last_hidden_state
    first, second = f.normalize((hidden * batch["mask"][..., None]).sum(1)).chunk(2)
    return first @ second.T * 20


def images():
    return {"inputs": torch.randn(2, 3, 224, 224), "targets": torch.randint(1000, (2,))}


def sentences():
    mask = (torch.arange(12) < torch.randint(4, 13, (8, 1))).long()
    return {"inputs": torch.randint(1000, 9000, (8, 12)), "mask": mask, "targets": torch.arange(4)}


MODELS = {
    "resnet18": ("timm/resnet18.a1_in1k", resnet18, images),
    "vit": ("google/vit-base-patch16-224", vit, images),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", minilm, sentences),
}


def record(folder, repository, logits, draw):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(repository, "config.json"), folder / "config.json")
    stored = load_file(hf_hub_download(repository, "model.safetensors"))
    stored, batch = {name: w for name, w in stored.items() if w.is_floating_point()}, draw()
    save_file(stored, folder / "model.safetensors")
    save_file(batch, folder / "batch.safetensors")
    weights = {n: torch.nn.Parameter(w.double(), "running_" not in n) for n, w in stored.items()}
    batch = {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}
    f.cross_entropy(logits(weights, batch), batch["targets"]).backward()
    gradients = {name: w.grad.float() for name, w in weights.items() if w.grad is not None}
    save_file(gradients, folder / "gradients.safetensors")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    for name, model in MODELS.items():
        record(root / name, *model)
    whisper = Path(__file__).parents[1] / "fixtures/whisper/make.py"
    subprocess.run([sys.executable, whisper, "openai/whisper-tiny", root / "whisper"], check=True)
