import base64
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import (
    build_winning_replies,
    read_episodes_by_job,
    read_files,
    read_json_lines,
    read_summary,
)
from fairgrid.reports.report import report_runs

TASK_COUNT = 4


@pytest.fixture(autouse=True)
def clear_endpoint_variables(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def replies(doorkey):
    return build_winning_replies(doorkey, TASK_COUNT)


@pytest.fixture
def server(replies):
    """Wins every task, unless `fault(request_index)` returns another response."""

    def answer(request_index, body):
        fault = server.fault(request_index)
        return make_completion(replies[json.dumps(body["messages"])]) if fault is False else fault

    with ChatServer(answer) as server:
        server.fault = lambda request_index: False
        yield server


@pytest.fixture
def arguments(server, tmp_path):
    return ["eval", "-m", "tiny", "--base-url", server.url, "-n", str(TASK_COUNT), "--out", str(tmp_path)]


def test_requests_hold_the_prompt_and_the_sampling(cli, server, arguments, replies, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", " secret-key\r\n")
    result = cli(*arguments, "-r", 2, "-t", 32, "-T", 0, "-S", '{"top_p": 0.5}', "-k", "MY_KEY")
    assert (result.exit_code, len(server.requests)) == (0, 2 * len(replies))
    for request in server.requests:
        assert request["path"] == "/v1/chat/completions"
        assert request["headers"]["Authorization"] == "Bearer secret-key"
        sent = {name: value for name, value in request["body"].items() if name != "messages"}
        assert sent == {"model": "tiny", "max_tokens": 32, "temperature": 0, "top_p": 0.5}
    summary = read_summary(tmp_path)
    assert (summary["episodes"], summary["success_rate"], summary["policy"]) == (2 * TASK_COUNT, 1, "tiny")
    assert (summary["prompt_tokens"], summary["completion_tokens"]) == (200 * len(replies), 6 * len(replies))
    assert b"secret-key" not in b"".join(read_files(tmp_path).values())
    assert not (tmp_path / "unfinished.jsonl").exists()
    assert f"may take up to {2 * TASK_COUNT * 64} requests" in result.stderr


def test_requests_are_concurrent(cli, server, arguments):
    barrier = threading.Barrier(64, timeout=30)
    server.fault = lambda request_index: request_index < 64 and barrier.wait() < 0
    assert cli(*arguments, "-r", 16, "-c", 64, "--retries", 0).exit_code == 0


def test_transient_faults_are_retried(cli, server, arguments, tmp_path):
    faults = {3: (429, "{}"), 9: (500, "{}"), 20: (503, "busy"), 31: None}
    server.fault = lambda request_index: faults.get(request_index, False)
    assert cli(*arguments).exit_code == 0
    assert (read_summary(tmp_path)["success_rate"], read_summary(tmp_path)["invalid_rate"]) == (1, 0)


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (lambda: (429, "slow down"), "answered 429: slow down"),
        (lambda: (502, "<html>\x1b[2J"), "answered 502: <html> [2J"),
        (lambda: (401, "{}"), "answered 401: check the API key"),
        (lambda: (400, "no images, please"), "answered 400: no images"),
        (lambda: None, "did not answer"),
        (lambda: time.sleep(2), "did not answer: timed out"),
        (lambda: (200, "<html>Sign in"), "sent no chat completion"),
        (lambda: (200, '{"error": "overloaded"}'), "sent an error: overloaded"),
        (lambda: (200, '{"choices": []}'), "sent no chat completion"),
        (lambda: make_completion("", "abort"), "aborted its reply: finish_reason is abort"),
    ],
)
def test_persistent_fault_is_never_scored(cli, server, arguments, replies, tmp_path, fault, expected_message):
    success_count = len(replies) // 2
    server.fault = lambda request_index: request_index >= success_count and fault()
    result = cli(*arguments, "-c", 1, "--retries", 0, "--timeout", 1)
    summary = read_summary(tmp_path)
    assert (result.exit_code, summary["complete"], summary["success_rate"], summary["invalid_rate"]) == (
        1,
        False,
        1,
        0,
    )
    assert "INCOMPLETE" in result.stdout and expected_message in result.stderr

    report = cli("report", tmp_path)
    assert report.exit_code == 1
    assert f"will be between {summary['episodes'] / TASK_COUNT:.1%} and 100.0%" in report.stdout

    server.fault, request_count = lambda request_index: False, len(server.requests)
    assert "--resume" in cli(*arguments).stderr and len(server.requests) == request_count
    assert cli(*arguments, "--resume").exit_code == 0
    assert len(server.requests) - request_count == len(replies) - success_count  # no reply is requested twice
    assert report_runs(tmp_path)["runs"][0]["prompt_tokens"] == 100 * len(replies)


def test_one_request_in_twenty_failing_completes_every_task(cli, doorkey, tmp_path):
    faults = itertools.cycle(
        [
            (200, '{"error": {"code": 502}}'),
            make_completion("<action>le", "error"),
            (400, "{}"),
            (200, ""),
            None,
        ]
    )
    plans = {}
    with fairgrid.Dialogue(doorkey) as dialogue:
        for task in doorkey["validation"]:
            dialogue.reset(task_id=task.task_id)
            plan = ", ".join(
                doorkey.world.actions[each] for each in doorkey.world.solver.solve(dialogue.state)
            )
            plans[json.dumps(dialogue.prompt().content())] = f"<action>{plan}</action>"

    def answer(request_index, body):
        plan = plans[json.dumps(body["messages"][-1]["content"])]
        return next(faults) if request_index % 20 == 0 else make_completion(plan)

    with ChatServer(answer) as server:
        result = cli("eval", "-m", "m", "-b", server.url, "--actions-per-reply", 40, "--out", tmp_path)
    summary = read_summary(tmp_path)
    assert (result.exit_code, summary["episodes"], summary["success_rate"], summary["turns"]) == (
        0,
        256,
        1,
        256,
    )
    assert len(server.requests) == 270


def test_rate_limit_uses_no_retries_while_other_requests_succeed(cli, tmp_path):
    condition, rejected_indexes = threading.Condition(), []

    def answer(request_index, body):
        """Rejects the first request five times, each time after two answers to the other episode."""
        with condition:
            if body == server.requests[0]["body"] and len(rejected_indexes) < 5:
                condition.wait_for(lambda: len(server.requests) > request_index + 3, 5)
                rejected_indexes.append(request_index)
                return 429, "{}"
            condition.notify_all()
        time.sleep(0.01)
        return make_completion("left")

    with ChatServer(answer) as server:
        result = cli("eval", "-m", "m", "-b", server.url, "-n", 2, "--retries", 1, "--out", tmp_path)
    assert (result.exit_code, len(rejected_indexes)) == (0, 5)


def test_replies_of_an_unfinished_episode_count_as_results(cli, server, arguments):
    server.fault = lambda request_index: request_index > 0 and (500, "{}")
    assert cli(*arguments, "-c", 1, "--retries", 0).exit_code == 1
    assert "already holds results" in cli(*arguments).stderr


def test_option_suggested_by_an_error_works_in_the_same_directory(cli, tmp_path):
    def reject_unsupported_fields(request_index, body):
        if body["messages"][0]["role"] == "system":
            return 400, '{"message": "System role not supported"}'
        if "max_tokens" in body:
            return 400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        return make_completion("left")

    with ChatServer(reject_unsupported_fields) as server:
        command = "eval", "-m", "m", "-b", server.url, "-n", 1, "--out", tmp_path
        assert "add --no-system-role" in cli(*command, "-t", 9).stderr
        command += ("--no-system-role",)
        assert """give -S '{"max_completion_tokens": N}'""" in cli(*command, "-t", 9).stderr
        assert cli(*command, "-S", '{"max_completion_tokens": 9}').exit_code == 0


def test_a_bad_key_stops_the_run_early(cli, server, arguments, tmp_path):
    server.fault = lambda request_index: (401, "{}")
    assert cli(*arguments, "-n", 256, "-c", 4, "--retries", 1).exit_code == 1
    assert len(server.requests) <= 12
    assert cli("report", tmp_path, "--html", tmp_path / "page.html").exit_code == 1


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes(cli, server, arguments, replies, tmp_path, signal_number):
    success_count, blocked, release = len(replies) + 10, threading.Semaphore(0), threading.Event()

    def block_request(request_index):
        if request_index < success_count:
            return False
        blocked.release()
        release.wait(60)

    server.fault = block_request
    arguments += ["-r", "2", "-c", "2"]
    command = [sys.executable, "-m", "fairgrid", *arguments]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert blocked.acquire(timeout=60) and blocked.acquire(timeout=60)
        assert "locked by another run" in cli(*arguments, "--resume").stderr
        os.kill(process.pid, signal_number)
        assert process.wait(20)
    release.set()
    assert not read_summary(tmp_path)["complete"] and read_json_lines(tmp_path)

    server.fault = lambda request_index: False
    assert cli(*arguments, "--resume").exit_code == 0
    assert len(server.requests) == 2 * len(replies) + 2  # only the two in flight were sent again
    assert [(each["rollout"], each["success"]) for each in read_episodes_by_job(tmp_path)] == [
        (0, True),
        (1, True),
    ] * TASK_COUNT


@pytest.mark.parametrize("change", [["-m", "other"], ["-T", "0.5"], ["-t", "9"], ["-S", '{"top_k": 1}']])
def test_another_model_or_sampling_does_not_resume(cli, arguments, change):
    cli(*arguments, "-n", 1)
    result = cli(*arguments, "--resume", *change)
    assert result.exit_code == 2 and "holds a run with another" in result.stderr


def test_the_models_own_failures_are_invalid_replies(cli, tmp_path):
    answers = [
        make_completion(None),
        make_completion("<action>left</action> or", "length"),
        make_completion("\ud83d"),
        make_completion("right", reasoning_content="<action>left</action>"),
    ]
    with ChatServer(lambda request_index, body: answers[request_index % 4]) as server:
        assert (
            cli("eval", "-m", "m", "-b", server.url, "-n", 1, "--text-only", "--out", tmp_path).exit_code == 0
        )
    (episode,) = read_json_lines(tmp_path)
    assert episode["actions"] == [None, None, None, "right"] * 16
    assert episode["invalid_causes"] == {"empty": 16, "cut_off": 16, "no_action": 16}
    assert episode["reasoning"][:4] == ["", "", "", "<action>left</action>"]
    assert report_runs(tmp_path)["runs"][0]["cut_off_replies"] == 16
    assert "Legend" in server.requests[0]["body"]["messages"][1]["content"]


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.parametrize("login", ["", "SECRET1:SECRET%402@"])
def test_credentials_reach_only_the_server(cli, server, tmp_path, monkeypatch, status, login):
    def echo_credentials(request_index):
        request = server.requests[request_index]
        return status, f"bad {request['headers']['Authorization']} at {request['path']}"

    server.fault = echo_credentials
    monkeypatch.setenv("OPENAI_API_KEY", "sk-SECRET3")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("//", "//" + login) + "?key=SECRET%2B4")
    result = cli("eval", "-m", "m", "-n", 1, "--retries", 0, "--out", tmp_path)
    basic_token = base64.b64encode(b"SECRET1:SECRET@2").decode()
    (request,) = server.requests
    assert request["path"] == "/v1/chat/completions?key=SECRET%2B4"
    assert request["headers"]["Authorization"] == (f"Basic {basic_token}" if login else "Bearer sk-SECRET3")
    output = result.output + b"".join(read_files(tmp_path).values()).decode()
    assert result.exit_code == 1 and "SECRET" not in output and basic_token not in output


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("-b SECRET@{host}", "must be an http or https URL"),
        ("-b http://me:SECRET@{host}x", "must be an http or https URL"),
        ("-b http://{host} -k SECRET", "is not set"),
        ("-b http://{host} -k TWO_LINES", "api_key must be printable ASCII"),
        ('-b http://{host} -S {{"n":2}}', "cannot set n"),
        ('-b http://{host} -t 5 -S {{"max_tokens":6}}', "given twice"),
        ("-b http://{host} -T nan", "must be JSON"),
    ],
)
def test_bad_endpoint_options(cli, server, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.setenv("TWO_LINES", "SECRET\nSECRET")
    option_list = options.format(host=f"127.0.0.1:{server.server_port}").split()
    result = cli("eval", "-m", "m", *option_list, "--out", tmp_path / "run")
    assert (result.exit_code, server.requests, list(tmp_path.iterdir())) == (2, [], [])
    assert expected_message in result.stderr and "SECRET" not in result.output


def test_there_is_no_default_endpoint(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)  # so that nothing can be sent even if this fails
    result = cli("eval", "-m", "m", "--out", tmp_path)
    assert result.exit_code == 2 and "needs --base-url" in result.stderr


def test_a_missing_client_says_what_to_install(cli, arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    assert 'pip install ".[openai]"' in cli(*arguments).stderr
