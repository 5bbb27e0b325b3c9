import asyncio
import email.utils
import json
import time
from contextlib import closing

import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from fairgrid.evaluation.policies import chat_client
from fairgrid.evaluation.policies.base import NoReplyError
from fairgrid.evaluation.policies.endpoint import EndpointPolicy

ACTIONS = ("left", "right", "forward", "pickup", "toggle")
PROMPT = fairgrid.Prompt("system", "text", None, ACTIONS, 0)
VALID_RESPONSE = make_completion("left")


def request_reply(*responses, **options):
    """Return the reply from a server that sends `responses` in order, and the request bodies."""
    with ChatServer(lambda request_index, body: responses[request_index]) as server:
        endpoint = fairgrid.Endpoint("m", server.url, api_key="unused", retries=len(responses) - 1, **options)
        with closing(EndpointPolicy(endpoint)) as policy:
            return policy.generate_replies([PROMPT])[0], [request["body"] for request in server.requests]


def make_response(message, finish_reason="stop", extra_fields=None, **choice_fields):
    choice = {"message": message, "finish_reason": finish_reason, **choice_fields}
    return 200, json.dumps({"choices": [choice], **(extra_fields or {})})


@pytest.mark.parametrize(
    "fault",
    [
        make_response({"content": ""}, extra_fields={"error": {"message": "overloaded"}}),
        make_response({"content": "right"}, error={"code": 502}),
        make_response({}),
        make_response({}, "length"),
        make_response(None),
        make_response({"role": "assistant"}),
        make_response({"content": ""}, None),
        make_response({"content": None, "reasoning_content": "right"}, None),
        make_completion("right", "error"),
        make_completion("", "insufficient_system_resource"),
        make_completion("", "content_filter: PROHIBITED_CONTENT"),
        make_completion("right", "a_reason_of_next_year"),
        (200, "[]"),
        (200, 'data: {"choices": []}'),
        (204, ""),
        (400, "{}"),
        (404, "{}"),
        (500, make_completion("right")[1]),
    ],
)
def test_incomplete_response_is_retried_and_then_raises(fault):
    reply, requests = request_reply(fault, VALID_RESPONSE)
    assert (reply.text, len(requests)) == ("left", 2)
    with pytest.raises(NoReplyError):
        request_reply(fault)


THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "<action>right</action>"}]}


@pytest.mark.parametrize(
    ("answer", "stop", "action"),
    [
        (make_completion(None, reasoning_content="<action>left</action>"), None, "left"),
        (make_completion("\n", reasoning="<action>left</action>"), None, "left"),
        (make_completion(None, "length", reasoning="<action>left</action>"), None, None),
        (make_completion([THINKING, {"type": "text", "text": "<action>left</action>"}]), None, "left"),
        (make_completion("left", "STOP"), None, "left"),
        (make_completion("left", None), None, "left"),
        (make_completion("left", "model_length"), None, None),
        (make_completion(None, refusal="I cannot"), None, None),
        (
            make_response({"content": "left"}, extra_fields={"error": None, "usage": {"prompt_tokens": "?"}}),
            None,
            "left",
        ),
        (make_completion("<action>left"), ["</action>"], "left"),
        (make_completion("<think>so</think> <ACTION>**left**"), "</action>", "left"),
        (make_completion("<action>left"), ["\n\n", "</"], "left"),
        (make_completion(None, reasoning_content="<action>left"), ["</action>\n"], "left"),
        (make_completion("<action>left</action>"), ["</action>"], "left"),
        (make_completion("<action>left", "length"), ["</action>"], None),
        (make_completion("<action>left"), ["\n"], None),
        (make_completion("<action>left"), None, None),
    ],
)
def test_finished_completion_is_parsed_in_every_format(answer, stop, action):
    reply, _ = request_reply(answer, sampling={"stop": stop})
    assert (None if reply.cut_off else fairgrid.parse_action(reply.text)) == action


def test_token_counts_may_be_floats():
    reply, _ = request_reply(
        make_response(
            {"content": "left"}, extra_fields={"usage": {"prompt_tokens": 10.0, "completion_tokens": 2}}
        )
    )
    assert (reply.prompt_tokens, reply.completion_tokens) == (10, 2)


@pytest.mark.parametrize(
    "start",
    [
        b"HTTP/1.1 200 OK\r\n\r\n",
        b"HTTP/1.1 500 No\r\nContent-Length: 9999\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX:",
    ],
)
def test_slow_response_times_out(start):
    def write_slowly(socket):
        socket.write(start)
        for _ in range(1000):
            socket.write(b" ")
            time.sleep(0.02)

    with pytest.raises(NoReplyError, match=r"timed out after 0\.3 s"):
        request_reply(write_slowly, timeout=0.3)


@pytest.fixture
def fake_clock(monkeypatch):
    class Clock:
        now = 0.0
        time = staticmethod(lambda: 1e9)
        monotonic = classmethod(lambda cls: cls.now)

    async def sleep(seconds, real_sleep=asyncio.sleep):
        Clock.now += seconds
        await real_sleep(0)

    monkeypatch.setattr(chat_client, "time", Clock)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return Clock


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for_and_announced(fake_clock, capsys, as_date):
    retry_after = email.utils.formatdate(1e9 + 300, usegmt=True) if as_date else "300"
    assert request_reply((429, "{}", {"Retry-After": retry_after}), VALID_RESPONSE)[0].text == "left"
    assert fake_clock.now == 300 and "waiting 300 s" in capsys.readouterr().err
    with pytest.raises(NoReplyError, match="asks for a wait of 86,400 s"):
        request_reply((429, "{}", {"Retry-After": "86400"}), VALID_RESPONSE)


def test_retry_delay_in_the_response_body_is_waited_for(fake_clock):
    retry_info = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "40s"}
    error_body = json.dumps([{"error": {"code": 429, "details": [retry_info]}}])
    assert request_reply((429, error_body, {"Server": "mock"}), VALID_RESPONSE)[0].text == "left"
    assert fake_clock.now == 40
