"""The Inspect task, compared with `fairgrid eval`."""

import json
import os
import random
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import fairgrid
from adapters.drivers import InspectDriver
from adapters.socket_audit import make_audited_command, read_socket_calls
from evaluation.runs.chat_server import ChatServer, make_completion
from fairgrid.errors import InputError
from hub.users import CHECKOUT

pytestmark = pytest.mark.needs("inspect_ai")
DRIVER = InspectDriver()
COURIER = {"suite": "robocourier", "text_only": True}


@pytest.fixture
def require_openai_provider():
    if int(metadata.version("openai").partition(".")[0]) < 3:
        pytest.skip("Inspect's OpenAI provider needs openai 3, which verifiers does not allow")


def run_inspect(directory, *arguments):
    """Run `inspect eval fairgrid/suite` through the entry point that pyproject.toml declares."""
    from inspect_ai.log import read_eval_log

    (dist_info := directory / "site/fairgrid-0.dist-info").mkdir(parents=True)
    entry_point = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["entry-points"][
        "inspect_ai"
    ]
    (dist_info / "METADATA").write_text("Name: fairgrid\nVersion: 0\n")
    (dist_info / "entry_points.txt").write_text(f"[inspect_ai]\nfairgrid = {entry_point['fairgrid']}\n")
    (dist_info / "direct_url.json").write_text(
        json.dumps({"url": CHECKOUT.as_uri(), "dir_info": {"editable": True}})
    )
    arguments = "eval", "fairgrid/suite", "--display", "none", *arguments
    command = make_audited_command(directory / "sockets.jsonl", "inspect_ai", *arguments)
    environment = os.environ | {"PYTHONPATH": str(dist_info.parent), "LOCAL_API_KEY": "unused"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = directory.glob("logs/*.eval")
    return read_eval_log(path)


def respond_variously(request_index, body):
    """Return a completion that depends only on the request, in one of the forms that servers use."""
    rng = random.Random(json.dumps(body["messages"], sort_keys=True).replace('"detail": "auto", ', ""))
    action = f"<action>{rng.choice(['up', 'down', 'left', 'right'])}"
    status, text = rng.choice(
        [
            make_completion(f"{action}</action>"),
            make_completion(action),  # the server removed the stop string
            make_completion(f"{action}</action>", "length"),
            make_completion(f"<think>wait</think>{action}</action>"),
            make_completion(f"<think>{action}</action></think>"),
            make_completion("", reasoning_content=f"{action}</action>"),
            make_completion("no action", reasoning_content=f"{action}</action>"),
        ]
    )
    completion = json.loads(text) | {"id": "1", "model": "m", "created": 0, "object": "chat.completion"}
    completion["choices"][0]["index"], completion["usage"]["total_tokens"] = 0, 103
    return status, json.dumps(completion)


@pytest.mark.usefixtures("require_openai_provider")
def test_command_gives_the_scores_of_eval_and_opens_only_the_models_port(tmp_path):
    with ChatServer(respond_variously) as server:
        model = "--model", "openai-api/local/m", "--model-base-url", server.url, "--stop-seqs", "</action>"
        settings = "-T", "suite=robocourier", "-T", "prompting={history: 1}"
        log = run_inspect(tmp_path, *model, *settings, "--limit", 2)
        policy = fairgrid.Endpoint("m", server.url, api_key="unused", sampling={"stop": ["</action>"]})
        summary = fairgrid.run_eval(
            "robocourier", policy=policy, prompting={"history": 1}, tasks=2, out="run"
        )
    assert (log.status, log.eval.task) == ("success", "fairgrid/suite")
    episodes = map(json.loads, Path("run/episodes.jsonl").read_text().splitlines())
    assert {sample.id: sample.scores["episode"].value for sample in log.samples} == {
        episode["task_id"]: {name: episode[name] for name in ("success", "reward", "steps", "invalid")}
        | episode["metrics"]
        | {"interrupted": 0}
        for episode in episodes
    }
    assert 0 < summary["invalid_rate"] < 1
    means = {score.name: score.metrics["mean"].value for score in log.results.scores}
    assert means["reward"] == pytest.approx(summary["mean_reward"])
    calls = read_socket_calls(tmp_path / "sockets.jsonl")
    assert {call[1:] for call in calls} == {("127.0.0.1", urlsplit(server.url).port)}


@pytest.mark.parametrize(
    ("limit", "step_count"),
    [({"token_limit": 350}, 3), ({"token_limit": 50}, 0), ({"message_limit": 6}, 2), ({"turn_limit": 4}, 4)],
)
def test_interrupted_episode_scores_its_played_replies_and_the_early_stop_penalty(limit, step_count):
    log = DRIVER.run_eval(COURIER, lambda messages: "up", limit=1, **limit)
    (sample,) = log.samples
    dialogue = fairgrid.Dialogue(**COURIER)
    dialogue.reset(task_id=sample.id)
    for _ in range(step_count):
        dialogue.step("up")
    penalty = dialogue.world.scorer.get_lowest_return(dialogue.state)
    assert log.status == "success" and sample.limit and penalty < 0
    assert sample.scores["episode"].value == {
        "success": 0,
        "reward": dialogue.reward + penalty,
        "steps": step_count,
        "invalid": 0,
        "interrupted": 1,
        "battery": 1 - step_count / 30,
    }
    assert [message.role for message in sample.messages].count("assistant") == step_count


@pytest.mark.usefixtures("require_openai_provider")
def test_context_overflow_is_an_error_without_a_score():
    import inspect_ai

    from fairgrid.adapters.inspect_ai import make_task

    body = json.dumps({"error": {"code": "context_length_exceeded", "message": "too many tokens"}})
    with ChatServer(lambda *_: (400, body)) as server:
        model = inspect_ai.model.get_model("openai-api/local/m", base_url=server.url, api_key="unused")
        (log,) = inspect_ai.eval(make_task(**COURIER), model, limit=1, **DRIVER.eval_options)
    assert log.status == "error" and "no reply (model_length): too many tokens" in log.error.message
    assert not log.samples[0].scores


def test_filtered_response_is_an_error_without_a_score():
    from inspect_ai.model import ModelOutput

    log = DRIVER.run_eval(COURIER, lambda _: ModelOutput.from_content("m", "up", "content_filter"), limit=1)
    assert log.status == "error" and "content_filter" in log.error.message
    assert not log.samples[0].scores


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suit": "robocourier"}, "suit"),
        ({"advantage": "optimal"}, "advantage must be None"),
        ({"suite": ["doorkey-8x8", "doorkey-8x8-varied"]}, "must be a single suite"),
    ],
)
def test_invalid_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        DRIVER.list_task_ids(options)


def test_entry_point_imports_no_simulator():
    script = "import sys, fairgrid.adapters.inspect_ai; print({'numba', 'gymnasium'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
