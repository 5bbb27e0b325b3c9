import json

import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_json_lines, read_summary


def make_response(usage, **fields):
    return 200, json.dumps(json.loads(make_completion("left")[1]) | {"usage": usage} | fields)


def count_tokens(messages):
    return sum(len(message["content"]) for message in messages) // 2


def truncate_tokens(messages):
    return min(count_tokens(messages), 2048)


def drop_oldest_messages(messages):
    while count_tokens(messages) > 2048:
        messages = [messages[0], *messages[3:]]
    return count_tokens(messages)


def start_server(tokenize):
    return ChatServer(lambda number, body: make_response({"prompt_tokens": tokenize(body["messages"])}))


@pytest.mark.parametrize("tokenize", [truncate_tokens, drop_oldest_messages])
@pytest.mark.parametrize("option", ["--history", "--shots"])
def test_a_truncated_prompt_is_never_scored(cli, tmp_path, tokenize, option):
    with start_server(tokenize) as server:
        command = "eval", "-m", "m", "-b", server.url, "-n", 1, "--text-only", option, 40, "--out", tmp_path
        result = cli(*command)
        assert result.exit_code == 1 and "truncated the prompt" in result.stderr
        assert "truncated the prompt" in cli(*command, "--resume").stderr
    assert read_summary(tmp_path)["episodes"] == 0
    assert server.requests[-1]["body"] == server.requests[-2]["body"]  # the resumed run made no progress


def test_a_whole_prompt_with_a_sliding_history_is_scored(cli, tmp_path):
    with start_server(count_tokens) as server:
        command = "eval", "-m", "m", "-b", server.url, "-n", 1, "--text-only", "--history", 8
        assert cli(*command, "--out", tmp_path).exit_code == 0


def test_tokens_of_unfinished_episodes_are_counted(cli, tmp_path):
    response, failure_start = make_response({"completion_tokens": 150}), 40
    with ChatServer(lambda number, body: response if number < failure_start else (500, "{}")) as server:
        command = "eval", "-m", "m", "-b", server.url, "-n", 2, "--text-only", "--retries", 0, "-o", tmp_path
        assert cli(*command).exit_code == 1 and read_summary(tmp_path)["completion_tokens"] == 40 * 150
        assert (
            cli(*command, "--resume").exit_code == 1
            and read_summary(tmp_path)["completion_tokens"] == 40 * 150
        )
        failure_start = 1000
        assert cli(*command, "--resume").exit_code == 0
    assert read_summary(tmp_path)["completion_tokens"] == 2 * 64 * 150


@pytest.mark.parametrize("command", [("eval",), ("eval", "--exact"), ("probe", "--ask", "door")])
def test_usage_details_and_server_identifiers_are_stored(cli, tmp_path, command):
    usage = {
        "prompt_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 64},
        "completion_tokens_details": {"reasoning_tokens": 7},
    }

    def respond(number, body):
        return make_response(usage, model="m-2026", system_fingerprint=f"fp_{number % 2}")

    with ChatServer(respond) as server:
        cli(*command, "-m", "m", "-b", server.url, "-n", 2, "--text-only", "--out", tmp_path)
    expected = {
        "cached_tokens": 64 * len(server.requests),
        "reasoning_tokens": 7 * len(server.requests),
        "served_models": ["m-2026"],
        "system_fingerprints": ["fp_0", "fp_1"],
    }
    assert {name: read_summary(tmp_path)[name] for name in expected} == expected
    assert "m-2026" in str(
        read_json_lines(tmp_path, "episodes.jsonl" if command == ("eval",) else "answers.jsonl")
    )


@pytest.mark.parametrize(
    "message", ["maximum context length is 512 tokens", "At most 0 image(s) may be sent"]
)
def test_advice_names_only_options_that_apply(tmp_path, message):
    with ChatServer(lambda number, body: (400, message)) as server:
        endpoint = fairgrid.Endpoint("m", server.url, retries=0)
        with pytest.raises(fairgrid.IncompleteRunError, match=r"\((lower -t, or raise|add --text-only)"):
            fairgrid.run_probe(policy=endpoint, ask="door", n=1, out=tmp_path / "probe")
        with pytest.raises(fairgrid.IncompleteRunError, match="lower --history, --shots"):
            fairgrid.run_eval(policy=endpoint, tasks=1, prompting={"shots": 1}, out=tmp_path / "eval")
