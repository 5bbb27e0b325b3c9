"""Stepping DoorKey

![Steps a second of fairgrid, the ports and MiniGrid](images/simulators.png)

Steps go through `fairgrid.make` and `make_vec`, with presampled random actions and resets included. Each
baseline runs in its own venv, created with uv. MiniGrid runs unwrapped, one env at a time. Every JAX env,
including fairgrid's, runs on the CPU with the whole loop compiled. The PyTorch env is called from Python for
each step. No GPU was measured.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from stepping import format_rate, measure_single_rate, measure_vector_rate
from timing import measure_best_seconds, print_section, print_table, run_process

ROOT = Path(__file__).parents[1]
PEERS = ROOT / "benchmarks/peers"
FARAMA = {"MiniGrid 3.0.0": "minigrid==3.0.0", "MiniGrid 3.4.0": "minigrid==3.4.0"}
PORTS = {"envpool": "envpool==1.2.7", "navix": "navix==4.0.0", "xminigrid": "xminigrid==0.9.3"}
SUITE, SIZES = "doorkey-8x8", (64, 1024, 16_384)
FIRST_STEP = "import fairgrid; env = fairgrid.make(); env.reset(seed=0); env.step(0)"


def create_peer_venv(requirement, version, venvs):
    python = venvs / requirement.replace("==", "-") / "bin" / "python"
    if not python.exists():
        subprocess.run(["uv", "venv", "-q", "-p", version, python.parents[1]], check=True)
    subprocess.run(
        ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python, requirement], check=True
    )
    return python


def read_rates(*command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def plot_rates(bars, path):
    import matplotlib.pyplot as plt

    names = sorted(bars, key=bars.get)
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    bar_container = axes.barh(
        names,
        [bars[name] for name in names],
        color=["C0" if n == "fairgrid" else "0.6" for n in names],
        log=True,
    )
    axes.bar_label(bar_container, [format_rate(bars[name]) for name in names], padding=4)
    axes.set(xlabel="Steps a second with the 7×7 view, best batch size", xlim=(5e3, 6 * max(bars.values())))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venvs", type=Path, default=ROOT / ".venv-peers")
    parser.add_argument("--ports-python", default="3.12", help="the ports need Python 3.12")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/images/simulators.png")
    arguments = parser.parse_args()

    pythons = {name: create_peer_venv(pin, sys.executable, arguments.venvs) for name, pin in FARAMA.items()}
    farama = {name: read_rates(python, PEERS / "farama.py") for name, python in pythons.items()}
    ports = {
        name: read_rates(
            create_peer_venv(pin, arguments.ports_python, arguments.venvs), PEERS / "ports.py", name
        )
        for name, pin in PORTS.items()
    }
    view_rates = {
        size: measure_vector_rate(SUITE, size, max(260, 2**18 // size), observation="view") for size in SIZES
    }

    def format_row(label, rate, observation):
        return [
            label,
            format_rate(rate),
            *(f"{rate / peer_rates[observation]:,.0f}×" for peer_rates in farama.values()),
        ]

    new_frame_rate = measure_vector_rate(SUITE, 64, 65)
    rows = [
        *(format_row(f"Vector `view`, {size:,} envs", view_rates[size], "view") for size in SIZES),
        format_row("Single `view`", measure_single_rate(SUITE, 100_000, observation="view"), "view"),
        format_row("Single `rgb`", measure_single_rate(SUITE, 10_000), "rgb"),
        format_row(
            "Vector `rgb`, 64 envs, `copy=False`", measure_vector_rate(SUITE, 64, 650, copy=False), "rgb"
        ),
        format_row("Vector `rgb`, 64 envs", new_frame_rate, "rgb"),
    ]
    peer_headers = [
        f"Against {name} ({format_rate(peer_rates['view'])} views, {format_rate(peer_rates['rgb'])} frames)"
        for name, peer_rates in farama.items()
    ]
    print_section(__doc__)
    print_table(["What", "Steps/s", *peer_headers], rows)

    jax_rates, torch_rates = (
        read_rates(sys.executable, PEERS / "ports.py", name) for name in ("jax", "torch")
    )
    rows = []
    for size in SIZES:
        port_rates = {name: rates[str(size)] for name, rates in ports.items()}
        fairgrid_rates = view_rates[size], jax_rates[str(size)], torch_rates[str(size)]
        ratios = (f"{format_rate(rate)} ({rate / max(port_rates.values()):.0f}×)" for rate in fairgrid_rates)
        rows.append([f"{size:,}", *map(format_rate, port_rates.values()), *ratios])
    print("The ratios are against the fastest port at that size.\n")
    print_table(["Envs", *ports, "`make_vec`", "`make_jax`", "`make_torch`"], rows)

    frames = np.ones((64, 448, 448, 3), np.uint8)
    copy_rate = 64 / measure_best_seconds(frames.copy, 30)
    starts = {name: [python, PEERS / "farama.py", "first-frame"] for name, python in pythons.items()}
    startup_seconds, *peer_seconds = (
        min(run_process(command).seconds for _ in range(7))
        for command in ([sys.executable, "-c", FIRST_STEP], *starts.values())
    )
    peer_startup_times = ", ".join(
        f"{seconds:.2f} s for {name}" for name, seconds in zip(starts, peer_seconds, strict=True)
    )
    print_table(
        ["What", "fairgrid", "Peer"],
        [
            [
                "Vector `rgb`, new arrays",
                f"{new_frame_rate / copy_rate:.0%}",
                f"`ndarray.copy`, {format_rate(copy_rate)} frames/s",
            ],
            ["Process start to first 448-pixel step", f"{startup_seconds:.2f} s", peer_startup_times],
        ],
    )
    bars = {name: peer_rates["view"] for name, peer_rates in farama.items()} | {
        name: max(peer_rates.values()) for name, peer_rates in ports.items()
    }
    plot_rates(bars | {"fairgrid": max(view_rates.values())}, arguments.plot)


if __name__ == "__main__":
    main()
