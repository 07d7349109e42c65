"""Times a whole training step in examples/finetune and in transformers, one after the other."""

import argparse
import json
from pathlib import Path

from measurements import save
from step_peers import PEERS, run_peer
from step_workloads import FAMILY_WORKLOADS, VARIANTS, WIDE_WORKLOADS, WORKLOADS, run_finetune

# Each has its workloads, and who takes part unless `--only` says otherwise.
SUITES = {
    "llama": (
        WORKLOADS,
        ["fused", "clipped", "no replay", "checkpointing", "eager", "compile", "graphs", "liger"],
    ),
    "families": (FAMILY_WORKLOADS, ["fused", "compile", "liger"]),
    "wide": (WIDE_WORKLOADS, ["fused", "fp8", "muon", "compile", "torchao"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finetune", type=Path, help="the built program")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--only", nargs="+", choices=[*VARIANTS, *PEERS], help="default: the suite's"
    )
    parser.add_argument("--suite", choices=SUITES, default="llama")
    parser.add_argument("--workload", default="", help="a part of its name")
    parser.add_argument("--rounds", type=int, default=1, help="to take turns on a noisy machine")
    arguments = parser.parse_args()

    suite, usual = SUITES[arguments.suite]
    usual = usual if arguments.device == "cuda" else ["fused", "eager"]
    chosen = [by for by in [*VARIANTS, *PEERS] if by in (arguments.only or usual)]
    workloads = [w for w in suite if w.device == arguments.device and arguments.workload in w.name]
    if not workloads:
        parser.error(f"no workload on {arguments.device} has {arguments.workload!r} in its name")
    if arguments.rounds > 1 and "liger" in chosen:
        parser.error("Liger-Kernel would stay patched into the later rounds; see --only")
    records = []
    for by in chosen * arguments.rounds:
        for workload in workloads:
            if by in VARIANTS:
                records.append(run_finetune(arguments.finetune, workload, by))
            else:
                records.append(run_peer(workload, by))
            print(json.dumps(records[-1]), flush=True)
            save(records, arguments.output)


if __name__ == "__main__":
    main()
