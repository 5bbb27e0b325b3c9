"""Stepping DoorKey on a GPU

Each implementation plays 128 steps of DoorKey 8x8 with the 7×7 view, a budget of 64 steps and autoreset. The
random actions are already on the device, and every step writes its observations, rewards and flags to device
memory. On a reset, the ports generate a board, and fairgrid samples a frozen task. Each JAX rollout is one
compiled `scan`, and each CUDA graph holds one rollout. Compilation is not timed. The ratios are against the
faster port at that size.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import time

from peers import ports
from stepping import format_rate
from timing import measure_best_seconds, print_section, print_table

STEP_COUNT, SIZES = 128, (1024, 16_384, 262_144)
PORTS = ("xminigrid", "navix")
TIMING_TIMEOUT_SECONDS = 60


def prepare_jax(make_loop, num_envs, actions, device):
    os.environ |= {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    import jax

    return make_loop(num_envs, actions), f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


def prepare_torch(num_envs, actions, device, is_compiled=False, is_captured=False):
    import torch

    roll_out = ports.make_fairgrid_torch_loop(num_envs, actions, device, is_compiled)
    roll_out()  # compiles, which is not allowed during a capture
    if device == "cpu":
        return roll_out, f"PyTorch {torch.__version__} on cpu, without CUDA graphs"
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            roll_out()

    def run():  # its closure keeps the graph's input tensors alive
        (graph.replay if is_captured else roll_out)()
        torch.cuda.synchronize()

    return run, f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


IMPLEMENTATIONS = {
    "xminigrid": functools.partial(prepare_jax, ports.make_xminigrid_loop),
    "navix": functools.partial(prepare_jax, ports.make_navix_loop),
    "`make_jax`": functools.partial(prepare_jax, ports.make_fairgrid_jax_loop),
    "`make_torch`, eager": prepare_torch,
    "`make_torch`, CUDA graph": functools.partial(prepare_torch, is_captured=True),
    "`make_torch`, compiled, CUDA graph": functools.partial(
        prepare_torch, is_compiled=True, is_captured=True
    ),
}


def run_worker(name, num_envs, device, connection):
    """Compile and send the platform's description. On request, send the steps per second."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is only for the table
    actions = ports.sample_actions(STEP_COUNT, num_envs)
    run, platform = IMPLEMENTATIONS[name](num_envs, actions, device)
    run()
    connection.send(platform)
    connection.recv()
    repeats = min(50, max(2, int(1 / measure_best_seconds(run, 1))))
    connection.send(actions.size / measure_best_seconds(run, repeats))


class Worker:
    """A process that measures one implementation at one batch size."""

    def __init__(self, name, num_envs, device):
        context = multiprocessing.get_context("spawn")
        self._label = f"{name}, {num_envs:,} envs"
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=run_worker, args=(name, num_envs, device, child_connection))
        self._process.start()
        child_connection.close()

    def receive_result(self, timeout_seconds):
        """Log and return the next message, or stop the process and return None if it failed or timed out."""
        try:
            result = self._connection.recv() if self._connection.poll(max(0, timeout_seconds)) else None
        except (EOFError, ConnectionError):
            result = None
        print(f"{self._label}: {result or 'failed or timed out'}", file=sys.stderr, flush=True)
        if result is None:
            self.stop_process()
        return result

    def measure_rate(self):
        if not self._process.is_alive():
            return None
        self._connection.send("start")
        rate = self.receive_result(TIMING_TIMEOUT_SECONDS)
        self.stop_process()
        return rate

    def stop_process(self):
        self._process.kill()
        self._process.join()


def format_cell(rates, name, size):
    rate, port_rates = rates[name, size], [rates.get((port, size)) for port in PORTS]
    if rate is None:
        return "failed"
    has_ratio = name not in PORTS and all(port_rates)
    return format_rate(rate) + (f" ({rate / max(port_rates):.1f}×)" if has_ratio else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Install xminigrid and navix first.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--compile-timeout", type=float, default=900, help="in seconds")
    parser.add_argument("--wait", action="store_true", help="start timing only when stdin is closed")
    arguments = parser.parse_args()

    # All workers compile in parallel. Then they are timed one at a time, while the others are idle.
    deadline = time.monotonic() + arguments.compile_timeout
    workers = {
        (name, size): Worker(name, size, arguments.device)
        for size in arguments.sizes
        for name in IMPLEMENTATIONS
    }
    platforms = {worker.receive_result(deadline - time.monotonic()) for worker in workers.values()}
    if arguments.wait:
        sys.stdin.read()
    rates = {key: worker.measure_rate() for key, worker in workers.items()}

    print_section(__doc__)
    print(f"Measured with {' and '.join(sorted(filter(None, platforms)))}.\n")
    print_table(
        ["Steps/s", *(f"{size:,} envs" for size in arguments.sizes)],
        [[name, *(format_cell(rates, name, size) for size in arguments.sizes)] for name in IMPLEMENTATIONS],
    )
    sys.exit(None in rates.values())


if __name__ == "__main__":
    main()
