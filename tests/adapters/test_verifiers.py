import subprocess
import sys

import pytest

import fairgrid
from adapters.drivers import VerifiersDriver
from adapters.model_server import run_verifiers

pytestmark = pytest.mark.needs("verifiers")

COURIER = {"suite": "robocourier", "text_only": True}


@pytest.fixture(scope="module")
def task_id():
    return fairgrid.load_suite("robocourier")["validation"].task_ids[1]


def make_oracle_responder(suite, tasks, text_only):
    """Return a responder that solves the tasks only if it receives exactly the dialogue's messages."""
    dialogue, oracle, replies = fairgrid.Dialogue(suite, text_only=text_only), fairgrid.Oracle(suite), []
    for task in tasks:
        dialogue.reset(task_id=task.task_id)
        for action in oracle.solution(task.initial_state):
            replies.append((dialogue.prompt().messages(), action))
            dialogue.step(action)
    return lambda request: next((action for sent, action in replies if sent == request["messages"]), "lost")


def test_vf_run_plays_doorkey_with_images(doorkey, tmp_path):
    tasks = doorkey["validation"][:2]
    episodes = run_verifiers(
        tmp_path, make_oracle_responder(doorkey, tasks, False), "fairgrid-tasks", "-n", "2", "-r", "2"
    )
    actual = [
        (logged["task"]["data"]["id"], logged["traces"][0]["rewards"]["reward"]["score"])
        for logged in episodes
    ]
    expected = [(task.task_id, 1 - 0.9 * (task.metadata["shortest_length"] / 64)) for task in tasks]
    assert sorted(actual) == sorted(2 * expected)


def test_vf_run_plays_robocourier_as_text(tmp_path):
    suite = fairgrid.load_suite("robocourier")
    arguments = "--env.taskset.arguments", '{"grid_size": 10, "battery_max": 30}'
    respond = make_oracle_responder(suite, suite["validation"][:1], True)
    (episode,) = run_verifiers(tmp_path, respond, "robocourier", "-n", "1", *arguments)
    (trace,) = episode["traces"]
    assert trace["metrics"] == {"success": 1, "steps": 33, "invalid": 0, "battery": 22 / 30}
    assert trace["agent"]["runtime"]["type"] == "subprocess"
    assert trace["info"]["fairgrid"] == {"suite_digest": suite.digest, "prompt": "fairgrid-text-v1"}


def test_a_reply_cut_off_by_the_token_limit_is_invalid(task_id):
    trace = VerifiersDriver().run_trace(
        VerifiersDriver().make_env(COURIER), task_id, lambda _: ("<action>up</action>", "length")
    )
    assert trace.metrics["invalid"] == trace.metrics["steps"] == 30


def test_history_and_examples_are_sent_with_no_system_role(task_id):
    prompting = fairgrid.Prompting(history=1, shots=1, system_role=False)
    dialogue, matches = fairgrid.Dialogue("robocourier", prompting=prompting), []
    dialogue.reset(task_id=task_id)

    def respond(request):
        matches.append(request["messages"] == dialogue.prompt().messages())
        dialogue.step("up")
        return "up"

    env = VerifiersDriver().make_env({"suite": "robocourier", "prompting": prompting}, max_turns=3)
    assert VerifiersDriver().run_trace(env, task_id, respond).metrics["steps"] == 3
    assert matches == [True] * 3


def test_server_failure_is_an_error_without_a_score(task_id):
    trace = VerifiersDriver().run_trace(VerifiersDriver().make_env(COURIER), task_id, lambda _: 400)
    assert (trace.ok, trace.rewards, trace.metrics) == (False, {}, {})


def test_invalid_arguments_are_rejected_during_option_parsing():
    from verifiers.v1.utils.loaders import resolve_env_config

    with pytest.raises(ValueError, match=r"grid_size must be .* from 2 to 128, \w+ 1"):
        resolve_env_config({"taskset": {"id": "robocourier", "arguments": {"grid_size": 1}}})


@pytest.mark.parametrize("agent", [{}, {"max_turns": 3}])
@pytest.mark.parametrize("taskset_id", ["fairgrid-tasks", "robocourier"])
def test_default_runtime_is_local(taskset_id, agent):
    from verifiers.v1.utils.loaders import resolve_env_config

    config = resolve_env_config({"taskset": {"id": taskset_id}, "agent": agent})
    assert config.agent.runtime.type == "subprocess"


def test_robocourier_does_not_need_verifiers():
    code = "import sys; from robocourier import *; make_env(); sys.exit('verifiers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
