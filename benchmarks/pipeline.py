"""Building and verifying

Each time is for a whole process on the DoorKey release, the best of two runs. The baseline is one process of
plain MiniGrid that searches on tuples and writes the same rows, byte for byte. Like `verify`, it renders its
tiles in every run; `build` uses cached tiles. Memory is the peak of the largest process.
"""

import os
import sys
import tempfile
from pathlib import Path

from timing import print_section, print_table, run_process

FAIRGRID_COMMAND = [sys.executable, "-m", "fairgrid"]
PEER_COMMAND = [sys.executable, Path(__file__).parent / "peers" / "plain_pipeline.py"]
REPEATS = 2


def main(scratch):
    environment = os.environ | {"FAIRGRID_CACHE": str(scratch / "cache")}

    def run_best(command):
        return min(run_process(command(run), env=environment) for run in range(REPEATS))

    cold = run_process([*FAIRGRID_COMMAND, "build", "--out", scratch / "cold"], env=environment)
    peer_usages = {
        "build": run_best(lambda run: [*PEER_COMMAND, "build", scratch / f"plain{run}"]),
        "verify": run_best(lambda run: [*PEER_COMMAND, "verify", scratch / "cold"]),
    }
    for name in ("candidates", "train", "evaluation"):  # both must have written the same rows
        assert (scratch / "plain0" / f"{name}.jsonl").read_bytes() == (
            scratch / "cold" / f"{name}.jsonl"
        ).read_bytes()
    usages = {
        "build": run_best(lambda run: [*FAIRGRID_COMMAND, "build", "--out", scratch / f"all{run}"]),
        "build --workers 1": run_best(
            lambda run: [*FAIRGRID_COMMAND, "build", "--out", scratch / f"one{run}", "--workers", "1"]
        ),
        "verify": run_best(lambda run: [*FAIRGRID_COMMAND, "verify", scratch / "cold"]),
        "verify --workers 1": run_best(
            lambda run: [*FAIRGRID_COMMAND, "verify", scratch / "cold", "--workers", "1"]
        ),
    }
    rows = []
    for name, usage in usages.items():
        peer_seconds = peer_usages[name.split()[0]].seconds
        cost = f"{usage.seconds:.2f} s, {usage.megabytes:.0f} MB"
        rows.append([f"`{name}`", cost, f"{peer_seconds:.2f} s", f"{peer_seconds / usage.seconds:.1f}×"])
    compile_cost = f"{cold.seconds - usages['build'].seconds:.1f} s, {cold.megabytes:.0f} MB"
    rows.append(["Compiling, on the first build", compile_cost, "", ""])
    rows.append(["`--help`", f"{run_best(lambda run: [*FAIRGRID_COMMAND, '--help']).seconds:.2f} s", "", ""])
    print_section(__doc__)
    print_table(["What", "fairgrid", "Plain MiniGrid", "Ratio"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
