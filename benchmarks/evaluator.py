"""Evaluation

A "free" policy returns precomputed replies and decodes no image, so its rows measure fairgrid's overhead
(prompts, stepping and logging) on all 256 validation tasks. The endpoint is a server on loopback, with 64
concurrent requests. It replies immediately for the CPU row, and after 0.25 s for the throughput row. The
baseline is a plain asyncio loop over Farama's MiniGrid, Pillow and the OpenAI client, for the first 8 turns
of an episode.
"""

import asyncio
import base64
import io
import itertools
import json
import multiprocessing
import random
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import openai
from minigrid.wrappers import RGBImgObsWrapper
from PIL import Image
from timing import print_section, print_table, run_process

import fairgrid
from fairgrid import Batched, Endpoint, run_eval

CONCURRENCY, LATENCY = 64, 0.25
PEER_TURNS = 8  # the peer's episodes are truncated to keep the benchmark short
ACTION_NAMES = ["left", "forward", "forward", "right", "forward", "pickup"]


def serve(listener):
    """Reply with varied actions that never succeed, after a delay in seconds given as the model name."""
    count = 0

    async def answer(reader, writer):
        nonlocal count
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                await asyncio.sleep(float(re.search(rb'"model": ?"([\d.]+)"', body)[1]))
                count += 1
                message = {
                    "role": "assistant",
                    "content": f"<action>{ACTION_NAMES[count * count // 3 % 6]}</action>",
                }
                text = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
                head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
                writer.write(head % len(text) + text)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def serve_forever():
        await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve_forever())


def measure_per_turn(function):
    """Return the wall and CPU seconds per turn of `function`, which returns its turn count."""
    wall, cpu = time.perf_counter(), time.process_time()
    turns = function()
    return (time.perf_counter() - wall) / turns, (time.process_time() - cpu) / turns


def measure_fairgrid(url, latency, directory):
    def run_episodes():
        policy = Endpoint(str(latency), url, api_key="unused")
        out = tempfile.mkdtemp(dir=directory)
        summary = run_eval(policy=policy, tasks=CONCURRENCY, concurrency=CONCURRENCY, out=out)
        return summary["mean_steps"] * summary["episodes"]

    return measure_per_turn(run_episodes)


def measure_peer(url, latency):
    tasks = fairgrid.load_suite()["validation"][:CONCURRENCY]
    envs = [RGBImgObsWrapper(fairgrid.restore_native(task.initial_state), tile_size=56) for task in tasks]
    frames = [env.observation({})["image"] for env in envs]

    async def play(client, env, frame):
        for _ in range(PEER_TURNS):
            Image.fromarray(frame).save(png := io.BytesIO(), "PNG")
            image = {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
            content = [
                {"type": "image_url", "image_url": image},
                {"type": "text", "text": env.unwrapped.mission},
            ]
            reply = await client.chat.completions.create(
                model=str(latency), messages=[{"role": "user", "content": content}]
            )
            name = re.search("<action>(.*?)</action>", reply.choices[0].message.content)[1]
            frame = env.step(env.unwrapped.actions[name])[0]["image"]

    async def play_all():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
            await asyncio.gather(*(play(client, *pair) for pair in zip(envs, frames, strict=True)))
        return CONCURRENCY * PEER_TURNS

    return measure_per_turn(lambda: asyncio.run(play_all()))


def iter_endpoint_rows(url, directory):
    # Warm the tile cache.
    run_eval(policy=Endpoint("0", url, api_key="unused"), tasks=1, out=directory / "warm")
    (_, fairgrid_cpu), (_, peer_cpu) = measure_fairgrid(url, 0, directory), measure_peer(url, 0)
    yield "An endpoint: CPU a turn", f"{fairgrid_cpu * 1e3:.2f} ms", f"{peer_cpu * 1e3:.2f} ms"
    fractions = (
        LATENCY / CONCURRENCY / timings[0]
        for timings in (measure_fairgrid(url, LATENCY, directory), measure_peer(url, LATENCY))
    )
    yield "An endpoint: share of the ideal throughput", *(f"{fraction:.0%}" for fraction in fractions)


def time_eval(directory, suite, **options):
    """Return the minimum wall time of three runs in this process, and the last run's summary."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        summary = run_eval(suite, out=tempfile.mkdtemp(dir=directory), **options)
        times.append(time.perf_counter() - start)
    return min(times), summary


def iter_overhead_rows(directory):
    for suite in ("doorkey-8x8", "robocourier"):
        names = fairgrid.load_suite(suite).world.actions
        replies = itertools.cycle(
            [f"<action>{name}</action>" for name in random.Random(0).choices(names, k=9973)]
        )
        policy = Batched(lambda prompts, replies=replies: list(itertools.islice(replies, len(prompts))))
        seconds, summary = time_eval(directory, suite, policy=policy)
        yield f"A free batched policy on `{suite}`: a turn", f"{seconds / summary['turns'] * 1e6:.0f} µs", ""

    uniform = dict.fromkeys(fairgrid.load_suite().world.actions, 0.2)
    policy = Batched(lambda prompts: [uniform] * len(prompts))
    seconds, summary = time_eval(directory, "doorkey-8x8", policy=policy)
    yield "The same on `doorkey-8x8`, giving probabilities", f"{seconds / summary['turns'] * 1e6:.0f} µs", ""
    seconds, summary = time_eval(directory, "doorkey-8x8", policy=policy, exact=True)
    yield f"That policy with `exact=True` ({summary['states']:,} states)", f"{seconds:.2f} s", ""

    command = [sys.executable, "-m", "fairgrid", "eval", "multiroom", "--policy", "epsilon:0.5", "--out"]
    seconds = min(run_process([*command, tempfile.mkdtemp(dir=directory)]).seconds for _ in range(2))
    yield "`fairgrid eval multiroom --policy epsilon:0.5`, the whole command", f"{seconds:.1f} s", ""


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as directory:
        multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        print_section(__doc__)
        print_table(
            ["What", "fairgrid", "Peer"],
            [*iter_overhead_rows(Path(directory)), *iter_endpoint_rows(url, Path(directory))],
        )
