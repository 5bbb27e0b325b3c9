import json
import math
import random
from contextlib import closing

import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_json_lines
from fairgrid.evaluation.policies.base import NoReplyError
from fairgrid.evaluation.policies.endpoint import EndpointPolicy

ACTIONS = ("left", "right", "forward", "pickup", "toggle")
BALROG_ACTIONS = ("turn left", "turn right", "go forward", "pick up", "toggle")
MAZE_ACTIONS = ("noop", "forward", "left", "right", "forward_left", "forward_right")
END = "<|im_end|>"


def make_token(text, probabilities=None):
    probabilities = probabilities or {text: 1}
    top = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
    return {"token": text, "logprob": math.log(probabilities[text]), "top_logprobs": top}


def make_response(*tokens, finish_reason="stop", **message):
    tokens = [make_token(token) if isinstance(token, str) else token for token in tokens]
    message = {"content": "".join(token["token"] for token in tokens).removesuffix(END)} | message
    choice = {"message": message, "finish_reason": finish_reason, "logprobs": {"content": tokens}}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100}})


def make_sampler(model, reports_end=True):
    """Return a handler that samples from `model`, which maps a prefix to its next-token distribution."""
    generator = random.Random(0)

    def sample_response(number, body):
        tokens, prefix = [], ""
        while not prefix.endswith(END):
            probabilities = model.get(prefix, {END: 1})
            (text,) = generator.choices(list(probabilities), probabilities.values())
            tokens.append(make_token(text, probabilities))
            prefix += text
        return make_response(*(tokens if reports_end else tokens[:-1]))

    return sample_response


def request_replies(response, names=ACTIONS, count=1, **sampling):
    with ChatServer(response if callable(response) else lambda number, body: response) as server:
        endpoint = fairgrid.Endpoint("m", server.url, sampling, api_key="unused", retries=0, choose=True)
        with closing(EndpointPolicy(endpoint)) as policy:
            replies = policy.generate_replies([fairgrid.Prompt("system", "text", None, names, 0)] * count)
    return replies, [request["body"] for request in server.requests]


def request_distribution(response, names=ACTIONS, **sampling):
    (reply,), _ = request_replies(response, names, **sampling)
    pairs = zip((*names, None), reply.probabilities, strict=True)
    return pytest.approx({name: value for name, value in pairs if value > 1e-3}, abs=1e-3)


NAME_TOKEN = make_token("left", {"left": 0.3, " Left": 0.1, "pick": 0.1, "I": 0.5})
THOUGHT_TOKEN = make_token("Right", {"Right": 0.9, "Okay": 0.1})


@pytest.mark.parametrize(
    "response",
    [
        make_response(NAME_TOKEN),
        make_response(NAME_TOKEN, "\n", "because", finish_reason="length"),
        make_response("**", NAME_TOKEN, "**"),
        make_response("<", "action", ">", NAME_TOKEN, "</"),
        make_response("<think>", THOUGHT_TOKEN, "</think>", "\n", NAME_TOKEN),
        make_response("<|channel>", "thought", THOUGHT_TOKEN, "<channel|>", NAME_TOKEN, END),
        make_response(THOUGHT_TOKEN, "</think>", NAME_TOKEN, END, content="left", reasoning_content="Right"),
        make_response(NAME_TOKEN, content="left", reasoning_content="Right"),
        make_response(NAME_TOKEN, content=None, reasoning_content="left"),
    ],
)
def test_probabilities_are_read_at_the_start_of_the_answer(response):
    (reply,), (request,) = request_replies(response)
    assert reply.probabilities == pytest.approx([0.8, 0, 0, 0.2, 0, 0]) and not reply.cut_off
    assert (request["logprobs"], request["top_logprobs"], request["max_tokens"]) == (True, 20, 16)


def test_temperature_is_applied_by_the_client():
    (reply,), (request,) = request_replies(make_response(NAME_TOKEN), temperature=0.5)
    assert reply.probabilities == pytest.approx([16 / 17, 0, 0, 1 / 17, 0, 0]) and request["temperature"] == 1
    assert request_distribution(make_response(NAME_TOKEN), temperature=0) == {"left": 1}


@pytest.mark.parametrize("temperature", [0, 1])
def test_negligible_probability_is_not_rescaled(temperature):
    response = make_response(make_token("Okay", {"Okay": 0.9999, "Right": 1e-7}), ",", " so")
    assert request_distribution(response, temperature=temperature) == {None: 1}


@pytest.mark.parametrize(
    ("tokens", "action"), [(("turn", " left"), "left"), (("move", " forward"), "forward")]
)
def test_phrases_of_the_grammar_count_for_their_action(tokens, action):
    first = make_token(tokens[0], {tokens[0]: 0.999, "toggle": 1e-4})
    assert request_distribution(make_response(first, tokens[1])) == {action: 1}


@pytest.mark.parametrize("text", ["left", "Okay"])
@pytest.mark.parametrize("probability", [0.3, 0.01])
def test_top_logprobs_with_only_the_sampled_token_is_refused(text, probability):
    with pytest.raises(NoReplyError, match=r"lists 1 token.*drop --choose"):
        request_replies(make_response(make_token(text, {text: probability})))


@pytest.mark.parametrize(
    "response",
    [
        make_completion("left"),
        make_response({"token": "left", "logprob": -0.1}),
        make_response(make_token("a", {"a": math.nan})),
        make_response(THOUGHT_TOKEN, ", not left", " but", content="left", reasoning_content="Right"),
    ],
)
def test_a_response_without_logprobs_of_its_answer_is_refused(response):
    with pytest.raises(NoReplyError, match=r"sent no log-probabilities.*drop --choose"):
        request_replies(response)


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
@pytest.mark.parametrize(
    ("opening", "message"),
    [
        ((), {"content": None, "reasoning_content": "Right, so"}),
        (("<think>",), {}),
        (("<think>",), {"content": ""}),
        (("[THINK]",), {}),
        (("<|channel|>", "analysis", "<|message|>"), {}),
        ((), {}),  # the chat template opened the thought
    ],
)
def test_an_unfinished_thought_is_never_an_action(opening, message, finish_reason):
    response = make_response(*opening, THOUGHT_TOKEN, ",", " so", finish_reason=finish_reason, **message)
    assert request_distribution(response) == {None: 1}


def test_a_separator_token_continues_a_name():
    assert request_distribution(make_response("forward", "_", "left"), MAZE_ACTIONS) == {"forward_left": 1}


@pytest.mark.parametrize("reports_end", [True, False])
def test_names_with_a_common_prefix_get_the_models_probabilities(reports_end):
    model = {
        "": {"forward": 0.8, "left": 0.2},
        "forward": {"_": 0.5, END: 0.5},
        "forward_": {"left": 0.75, "right": 0.25},
    }
    replies, _ = request_replies(make_sampler(model, reports_end), MAZE_ACTIONS, count=8)
    assert [reply.probabilities for reply in replies] == [pytest.approx([0, 0.4, 0.2, 0, 0.3, 0.1, 0])] * 8


@pytest.mark.parametrize(("temperature", "expected"), [(0, [1, 0, 0, 0, 0, 0]), (1, [0.6, 0, 0.4, 0, 0, 0])])
def test_one_model_distribution_gives_one_result(temperature, expected):
    model = {"": {"turn": 0.6, "go": 0.4}, "turn": {" left": 1}, "go": {" forward": 1}}
    replies, requests = request_replies(make_sampler(model), BALROG_ACTIONS, 32, temperature=temperature)
    assert [reply.probabilities for reply in replies] == [pytest.approx(expected)] * 32
    assert sum(reply.prompt_tokens for reply in replies) == 100 * len(requests) > 100 * 32


def test_prose_after_a_name_discounts_unsampled_names_too():
    model = {
        "": {"left": 0.55, "right": 0.45},
        "left": {END: 0.5, " of": 0.5},
        "right": {END: 0.5, ",": 0.5},
    }
    replies, _ = request_replies(make_sampler(model), count=8)
    assert [reply.probabilities for reply in replies] == [pytest.approx([0.55, 0.45, 0, 0, 0, 0])] * 8


def test_a_prefix_that_is_never_sampled_is_refused(monkeypatch):
    monkeypatch.setattr("fairgrid.evaluation.policies.choosing.MAX_SAMPLE_COUNT", 3)
    with pytest.raises(NoReplyError, match=r"prefix 'turn' has probability 0\.40"):
        request_replies(make_response(make_token("toggle", {"toggle": 0.6, "turn": 0.4})))


@pytest.mark.parametrize("exact", [False, True])
def test_the_models_text_is_logged(tmp_path, exact):
    response = make_response(make_token("Okay", {"Okay": 0.7, "left": 0.3}), ",", " so")
    with ChatServer(lambda number, body: response) as server:
        endpoint = fairgrid.Endpoint("m", server.url, choose=True)
        fairgrid.run_eval(policy=endpoint, tasks=1, text_only=True, exact=exact, out=tmp_path)
    if exact:
        assert {answer["completion"] for answer in read_json_lines(tmp_path, "answers.jsonl")} == {"Okay, so"}
    else:
        (episode,) = read_json_lines(tmp_path)
        assert (episode["completions"], episode["replies"]) == (["Okay, so"] * 64, ["left"] * 64)


@pytest.mark.parametrize(("options", "expected"), [((), 1), (("-T", 0), 0)])
@pytest.mark.parametrize("command", [("eval",), ("probe", "--ask", "action", "--variants", "plain")])
def test_the_printed_result_names_the_temperature(cli, tmp_path, command, options, expected):
    with ChatServer(lambda number, body: make_response("left")) as server:
        arguments = "-m", "m", "-b", server.url, "-n", 1, "--text-only", "--choose", "--out", tmp_path
        result = cli(*command, *arguments, *options)
    assert f"m (--choose at temperature {expected}) on doorkey-8x8" in result.stdout
