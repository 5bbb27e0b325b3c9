"""OpenEnv server

`fairgrid serve` runs in its own process, and the client is OpenEnv's `GenericEnvClient`, on loopback.
The peer is a bare OpenEnv environment, with OpenEnv's and Uvicorn's defaults, that simulates nothing and
returns one stored fairgrid observation. A step's cost is the server's CPU time, with 64 connections that play
random actions on the validation tasks; resets are included. The last row is from the start of the process to
the end of one such episode on every validation task. It needs the `openenv` extra.
"""

import asyncio
import json
import random
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
from timing import print_section, print_table

import fairgrid

CONNECTION_COUNT = 64
CASES = {
    "`doorkey-8x8`, images": ("doorkey-8x8", False),
    "`doorkey-8x8`, text": ("doorkey-8x8", True),
    "`multiroom`, images": ("multiroom", False),
}
PEER_SCRIPT = """
import json, socket, sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class EchoAction(Action):
    reply: str

class EchoObservation(Observation):
    messages: list

class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self):
        self.step_count = 0
        return EchoObservation(messages=messages)

    def step(self, action):
        self.step_count += 1
        return EchoObservation(messages=messages, reward=0.0, done=self.step_count == max_steps)

messages, max_steps = json.load(sys.stdin)
app = create_app(Echo, EchoAction, EchoObservation, max_concurrent_envs=1024)
listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
"""


@contextmanager
def start_server(*arguments, stdin_text=""):
    """Run Python with `arguments`, and yield the process and the URL that ends its first line."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            with process.stdin:
                process.stdin.write(stdin_text)
            if not (line := process.stdout.readline()):
                raise subprocess.CalledProcessError(process.wait(), command)
            yield psutil.Process(process.pid), line.split()[-1]
        finally:
            process.terminate()


def start_fairgrid(suite, *options):
    return start_server("-m", "fairgrid", "serve", suite, "--port", 0, *options)


def play_episodes(url, suite, task_count=None):
    """Play one random episode on each of the first `task_count` validation tasks. Return the step count."""
    from openenv import GenericEnvClient

    suite = fairgrid.load_suite(suite)
    indexes = iter(range(len(suite["validation"]))[:task_count])
    actions = [{"reply": f"<action>{name}</action>"} for name in suite.world.actions]

    async def play_connection():
        step_count = 0
        async with GenericEnvClient(url) as client:
            for index in indexes:
                result, rng = await client.reset(split="validation", index=index), random.Random(index)
                while not result.done:
                    result = await client.step(rng.choice(actions))
                    step_count += 1
        return step_count

    async def play_all():
        return sum(await asyncio.gather(*(play_connection() for _ in range(CONNECTION_COUNT))))

    return asyncio.run(play_all())


def time_served_split(suite):
    """Return the seconds from starting `fairgrid serve` to finishing an episode on every validation task."""
    from openenv import GenericEnvClient  # noqa: F401 (the client's import is not timed)

    start = time.perf_counter()
    with start_fairgrid(suite) as (_, url):
        play_episodes(url, suite)
        return time.perf_counter() - start


def measure_server(server, suite):
    """Return the server's CPU seconds until it listens and per step, and then its resident megabytes."""
    with server as (process, url):
        startup_seconds = sum(process.cpu_times()[:2])
        step_count = play_episodes(url, suite, CONNECTION_COUNT)
        step_seconds = (sum(process.cpu_times()[:2]) - startup_seconds) / step_count
        return startup_seconds, step_seconds, process.memory_info().rss / 2**20


def iter_rows():
    for label, (suite, text_only) in CASES.items():
        dialogue = fairgrid.Dialogue(suite, "validation", text_only=text_only)
        dialogue.reset(index=0)
        peer_input = json.dumps([dialogue.prompt().messages(), dialogue.state["max_steps"]])
        servers = (
            start_fairgrid(suite, *["--text-only"] * text_only),
            start_server("-c", PEER_SCRIPT, stdin_text=peer_input),
        )
        startup, step, memory = zip(*(measure_server(server, suite) for server in servers), strict=True)
        yield f"A step: {label}", *(f"{seconds * 1e6:.0f} µs" for seconds in step)
    yield "CPU time until it listens, for the last suite", *(f"{seconds:.1f} s" for seconds in startup)
    yield "Resident memory after those episodes", *(f"{megabytes:.0f} MB" for megabytes in memory)
    yield "All 256 validation tasks of `doorkey-8x8`", f"{time_served_split('doorkey-8x8'):.1f} s", ""


if __name__ == "__main__":
    print_section(__doc__)
    print_table(["What", "fairgrid", "Peer"], iter_rows())
