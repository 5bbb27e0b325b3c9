"""`fairgrid serve`, with OpenEnv's own client on loopback."""

import asyncio
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from urllib.parse import urlsplit

import psutil
import pytest

import fairgrid
from adapters.drivers import OpenEnvDriver
from adapters.socket_audit import make_audited_command, read_socket_calls
from fairgrid.errors import UnsupportedError

needs_openenv = pytest.mark.needs("openenv")
DRIVER = OpenEnvDriver()


@pytest.fixture(scope="module")
def url():
    with DRIVER.serve({"suite": "doorkey-8x8"}, max_sessions=300) as url:
        yield url


@pytest.fixture
def client(url):
    with connect(url) as client:
        yield client


def connect(url):
    from openenv import GenericEnvClient

    return GenericEnvClient(url).sync()


def wait_until_accepted(url, timeout=30):
    deadline = time.monotonic() + timeout
    while True:
        try:
            with connect(url) as client:
                return client.reset()
        except RuntimeError as error:
            assert "CAPACITY_REACHED" in str(error) and time.monotonic() < deadline
            time.sleep(0.05)


def open_raw_session(url):
    """Return a socket that has started an episode, and that answers no ping."""
    from websockets.client import ClientProtocol
    from websockets.uri import parse_uri

    uri = parse_uri(f"{url.replace('http', 'ws')}/ws")
    protocol, connection = ClientProtocol(uri), socket.create_connection((uri.host, uri.port), timeout=30)

    def exchange():
        connection.sendall(b"".join(protocol.data_to_send()))
        while not (events := protocol.events_received()):
            protocol.receive_data(connection.recv(2**16))
        return events[0]

    protocol.send_request(protocol.connect())
    exchange()
    protocol.send_text(b'{"type": "reset"}')
    exchange()
    return connection


@needs_openenv
def test_256_concurrent_episodes_equal_the_core_env(url, doorkey):
    from openenv import GenericEnvClient

    env, dialogue = fairgrid.make(doorkey, "validation", "view"), fairgrid.Dialogue(doorkey, "validation")
    all_replies, expected = [], []
    for index in range(256):
        env.reset(options={"index": index})
        dialogue.reset(index=index)
        path = list(env.world.solver.solve(env.get_state())) if index % 32 else []
        rng, replies, steps = random.Random(index), [], []
        while not dialogue.done:
            action = None if rng.random() < 0.1 else path.pop(0) if path else rng.randrange(3)
            replies.append("no action" if action is None else env.action_names[action])
            _, reward, terminated, truncated, info = env.skip() if action is None else env.step(action)
            dialogue.step(replies[-1])
            prompt_hash = hash(json.dumps(dialogue.prompt().messages()))
            steps.append((reward, terminated or truncated, truncated, info["success"], prompt_hash))
        all_replies.append(replies)
        expected.append(steps)
    assert {steps[-1][3] for steps in expected} == {True, False}

    async def play_episode(index, barrier):
        async with GenericEnvClient(url, connect_timeout_s=60) as client:
            await client.reset(split="validation", index=index)
            await barrier.wait()
            steps = []
            for reply in all_replies[index]:
                result = await client.step({"reply": reply})
                flags = result.observation["truncated"], result.observation["success"]
                prompt_hash = hash(json.dumps(result.observation["messages"]))
                steps.append((result.reward, result.done, *flags, prompt_hash))
            return steps

    async def play_all():
        barrier = asyncio.Barrier(256)
        return await asyncio.gather(*(play_episode(index, barrier) for index in range(256)))

    assert asyncio.run(play_all()) == expected


@needs_openenv
def test_responses_have_no_oracle_data(url, client, doorkey):
    task_id = doorkey["validation"].task_ids[3]
    task = DRIVER.request(f"{url}/fairgrid/task", {"split": "validation", "index": 3}).json()["task"]
    assert task == {"split": "validation", "index": 3, "task_id": task_id}
    dialogue = fairgrid.Dialogue(doorkey)
    dialogue.reset(task_id=task_id)
    first = client.reset(**task, episode_id="label")
    flags = {"metadata": {}, "success": False, "truncated": False, "invalid_cause": None}
    assert first.observation == flags | {"messages": dialogue.prompt().messages()}
    cause = dialogue.step("left", cut_off=True).cause
    second = client.step({"reply": "left", "cut_off": True})
    assert second.observation == flags | {"messages": dialogue.prompt().messages(), "invalid_cause": cause}
    assert (first.reward, first.metadata, second.reward, second.metadata) == (None, None, 0, None)
    assert client.state() == {
        "episode_id": "label",
        "step_count": 1,
        "task_id": task_id,
        "split": "validation",
        "done": False,
        "success": False,
        "invalid_count": 1,
        "episode_reward": 0,
    }
    metadata = DRIVER.request(f"{url}/metadata").json()
    assert {key: value for key, value in metadata.items() if value} == {
        "name": "fairgrid",
        "description": f"doorkey-8x8 (digest {doorkey.digest}) with the prompt fairgrid-vlm-v1",
        "version": fairgrid.__version__,
    }
    with (
        pytest.raises(UnsupportedError, match="advantage must be None"),
        DRIVER.serve({"advantage": "optimal"}),
    ):
        pass


@needs_openenv
def test_task_api_lists_both_splits(url, doorkey):
    def post(route, **body):
        return DRIVER.request(f"{url}/fairgrid/{route}", body)

    assert [item["name"] for item in DRIVER.request(f"{url}/fairgrid/splits").json()] == [
        "train",
        "validation",
    ]
    assert post("num_tasks", split="train").json() == {"num_tasks": len(doorkey["train"])}
    tasks = post("task_range", split="train", start=-2).json()["tasks"]
    assert [task["task_id"] for task in tasks] == doorkey["train"].task_ids[-2:]
    for response, message in [
        (post("tasks", split="reserved"), "split must be one of 'train', 'validation', got 'reserved'"),
        (post("task", split="validation", index=-1), "index must be an integer from 0 to 255, got -1"),
    ]:
        assert (response.status_code, response.json()["detail"]) == (400, message)


@needs_openenv
def test_invalid_reset_is_refused_and_keeps_the_episode(client, doorkey):
    held_out = doorkey["validation"][0]
    with pytest.raises(RuntimeError, match="call reset first"):
        client.step({"reply": "left"})
    client.reset(index=5)
    client.step({"reply": "left"})
    state = client.state()
    assert (state["task_id"], state["step_count"]) == (doorkey["train"].task_ids[5], 1)
    for options, message in [
        ({"idnex": 1}, "unexpected keyword argument 'idnex'"),
        ({"state": held_out.initial_state}, "unexpected keyword argument 'state'"),
        ({"task_id": held_out.task_id}, "train"),
        ({"task_id": 7}, "got 7"),
        ({"split": "reserved"}, "split must be"),
        ({"split": "validation", "index": 256}, "index must be an integer from 0 to 255"),
        ({"index": True}, "index must be an integer"),
        ({"split": "validation", "index": 1, "task_id": held_out.task_id}, "task_id must be .* with index=1"),
        ({"seed": -1}, "seed must be an integer"),
        ({"episode_id": 3}, "episode_id must be"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            client.reset(**options)
    for action in {"action": "left"}, {"reply": 0}, {"reply": "left", "cut_off": "no"}:
        with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
            client.step(action)
    assert client.state() == state


@needs_openenv
def test_seed_selects_the_core_envs_task_sequence(client, doorkey):
    env = fairgrid.make(doorkey, "train", "view")
    for seed in 7, None, None, 7:
        client.reset(seed=seed)
        assert client.state()["task_id"] == env.reset(seed=seed)[1]["task_id"]


@needs_openenv
def test_http_step_is_refused_instead_of_playing_a_new_episode(url):
    assert DRIVER.request(f"{url}/reset", {"index": 0}).status_code == 200
    assert DRIVER.request(f"{url}/reset", {"idnex": 0}).status_code == 400
    response = DRIVER.request(f"{url}/step", {"action": {"reply": "left"}})
    assert response.status_code == 400 and "WebSocket" in response.json()["detail"]


@needs_openenv
def test_oversized_messages_are_refused(url, client):
    from websockets.exceptions import ConnectionClosed

    client.reset()
    assert client.step({"reply": "x" * 10**6 + "<action>left</action>"}).observation["invalid_cause"] is None
    with pytest.raises(ConnectionClosed, match=r"1009|no close frame"):
        client.step({"reply": "x" * 2**20})
    assert not client.reset().done
    assert DRIVER.request(f"{url}/fairgrid/tasks", {"split": "x" * 2**20}).status_code == 413


@needs_openenv
@pytest.mark.parametrize(("closes_socket", "ping_timeout"), [(True, 600), (False, 0.5)])
def test_dropped_connection_frees_its_session(closes_socket, ping_timeout):
    with (
        DRIVER.serve({}, max_sessions=1, ping_timeout=ping_timeout) as url,
        open_raw_session(url) as connection,
    ):
        if closes_socket:
            with connect(url) as client, pytest.raises(RuntimeError, match="CAPACITY_REACHED"):
                client.reset()
            connection.close()
        assert not wait_until_accepted(url).done


@needs_openenv
def test_episode_reward_includes_the_early_stop_penalty():
    with DRIVER.serve({"suite": "robocourier"}) as url, connect(url) as client:
        client.reset(index=0)
        assert client.state()["episode_reward"] == -25


@needs_openenv
def test_mixture_repeats_training_tasks_by_weight(doorkey):
    with DRIVER.serve({"suite": ["doorkey-8x8=3", "doorkey-8x8-varied"]}) as url, connect(url) as client:
        tasks = DRIVER.request(f"{url}/fairgrid/tasks", {"split": "train"}).json()["tasks"]
        client.reset(index=len(tasks) - 1)
        assert client.state()["task_id"] == tasks[-1]["task_id"]
    task_ids = set(doorkey["train"].task_ids)
    assert Counter(task["task_id"] in task_ids for task in tasks)[True] / len(tasks) == pytest.approx(
        0.75, 0.01
    )


@needs_openenv
def test_command_opens_only_its_loopback_port(tmp_path):
    arguments = "serve", "robocourier", "--port", 0, "--text-only", "--history", 1, "-a", '{"grid_size": 10}'
    command = make_audited_command(tmp_path / "sockets.jsonl", "fairgrid", *arguments)
    environment = os.environ | {
        "ENABLE_WEB_INTERFACE": "true"
    }  # would make OpenEnv's `create_app` use Gradio
    dialogue = fairgrid.Dialogue("robocourier", "train", prompting={"text_only": True, "history": 1})
    dialogue.reset(index=0)
    dialogue.step("up ?")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with connect(url) as client:
                client.reset(index=0)
                result = client.step({"reply": "up \ud83d"})  # a token limit can split a surrogate pair
            assert result.observation["messages"] == dialogue.prompt().messages()
            assert [DRIVER.request(f"{url}/{page}").status_code for page in ("web", "docs")] == [404, 404]
            connections = psutil.Process(process.pid).net_connections("all")
            listeners = [tuple(item.laddr) for item in connections if item.status == psutil.CONN_LISTEN]
            assert listeners == [("127.0.0.1", urlsplit(url).port)]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert read_socket_calls(tmp_path / "sockets.jsonl") == {("socket.bind", "127.0.0.1", 0)}


def test_command_refuses_an_empty_host_and_names_the_missing_extra(cli, monkeypatch):
    for name in "openenv.core.env_server", "gradio":
        monkeypatch.setitem(sys.modules, name, None)
    for name in "fairgrid.adapters.openenv", "fairgrid.adapters.openenv_server":
        monkeypatch.delitem(sys.modules, name, raising=False)
    for arguments, message in (["--host", ""], "must be an address"), ([], "pip install '.[openenv]'"):
        result = cli("serve", *arguments)
        assert result.exit_code == 2 and message in result.stderr
