"""The training steps that are timed, and how examples/finetune is run on them."""

import json
import random
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from measurements import Record, record
from timer import device_name

SHAPES = Path(__file__).resolve().parents[2] / "examples" / "finetune" / "shapes"
# As many as finetune leaves out of its speed.
UNTIMED_STEPS = 3


@dataclass(frozen=True)
class Workload:
    shape: str
    batch: int
    sequence: int
    steps: int
    device: str = "cuda"
    dtype: str = "bf16"

    @property
    def name(self) -> str:
        precision = f" {self.dtype}" if self.device == "cpu" else ""
        return f"{self.shape} {self.batch}x{self.sequence}{precision}"

    @property
    def config(self) -> Path:
        return SHAPES / f"{self.shape}.json"

    def tokens(self) -> list[int]:
        """A batch of them, and one more target."""
        vocab_size = json.loads(self.config.read_text())["vocab_size"]
        return random.Random(0).choices(range(vocab_size), k=self.batch * self.sequence + 1)

    def record(self, by: str, tokens_per_second: float, peak_bytes: int | None) -> Record:
        ms = 1e3 * self.batch * self.sequence / tokens_per_second
        facts = {"tokens_per_second": tokens_per_second, "peak_bytes": peak_bytes}
        return record(device_name(self.device == "cuda"), self.name, by, "step", ms) | facts


WORKLOADS = [
    Workload("smollm2-135m", 4, 1024, steps=60),
    Workload("smollm2-135m", 32, 1024, steps=25),
    Workload("llama-3.2-1b", 16, 1024, steps=10),
    Workload("smollm2-135m", 4, 256, steps=5, device="cpu", dtype="f32"),
    Workload("smollm2-135m", 4, 256, steps=5, device="cpu"),
]
# The other families are timed beside the two fastest peers alone.
FAMILY_WORKLOADS = [
    Workload("qwen3-0.6b", 16, 1024, steps=10),
    Workload("gemma-3-1b", 16, 1024, steps=10),
    Workload("qwen3-30b-a3b-4-layers", 4, 1024, steps=20),
]
# These are wide enough for FP8.
WIDE_WORKLOADS = [
    Workload("llama-3.2-1b", 16, 1024, steps=10),
    Workload("llama-3.1-8b-8-layers", 16, 1024, steps=6),
    Workload("llama-3.1-8b-8-layers", 2, 2048, steps=12),
]

# The peers do not clip.
VARIANTS = {
    "fused": ["--clip=0"],
    "clipped": ["--clip=1"],
    "no replay": ["--clip=0", "--no-replay"],
    "checkpointing": ["--clip=0", "--checkpointing"],
    "fp8": ["--clip=0", "--fp8"],
    "muon": ["--clip=0", "--optimizer=muon"],
}


def finetune_command(
    program: Path, workload: Workload, folder: Path, flags: Sequence[str], start: Path | None = None
) -> list[str]:
    """The data and the report are in `folder`."""
    data, report = folder / "tokens.jsonl", folder / "report.json"
    data.write_text(json.dumps({"input_ids": workload.tokens()}))
    return [
        str(program.resolve()),
        *([f"--model={start}"] if start else [f"--model={workload.config}", "--random-init"]),
        *(f"--device={workload.device}", f"--dtype={workload.dtype}"),
        *(f"--data={data}", f"--batch={workload.batch}", f"--sequence={workload.sequence}"),
        *(f"--steps={UNTIMED_STEPS + workload.steps}", "--validation=0", "--sample=0"),
        *(f"--report={report}", *flags),
    ]


def run_finetune(
    program: Path,
    workload: Workload,
    variant: str,
    environment: Mapping[str, str] | None = None,
    flags: Sequence[str] | None = None,
    start: Path | None = None,
) -> Record:
    """By default with the variant's flags, and from new weights."""
    with tempfile.TemporaryDirectory() as folder:
        command = finetune_command(
            program, workload, Path(folder), flags or VARIANTS[variant], start
        )
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise RuntimeError(f"{workload.name}, {variant}: {done.stderr}")
        figures = json.loads(Path(folder, "report.json").read_text())
    facts = {key: figures[key] for key in ("driver_bytes", "expected_bytes")}
    return workload.record(variant, figures["tokens_per_second"], figures["peak_bytes"]) | facts
