"""Parsing a chat completion response. Only a completion that the model finished becomes a reply."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Reply, sanitize_text
from fairgrid.evaluation.policies.logprobs import Token
from fairgrid.files import convert_to_type
from fairgrid.play.dialogue.reasoning import remove_reasoning

# An allowlist of `finish_reason` values, because servers keep adding values for aborted requests.
_STOP_REASONS = {"stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"}
_STOP_REASONS |= {"tool_calls", "function_call"}
_LENGTH_REASONS = {"length", "max_tokens", "model_length"}
_TRAILING_SPECIAL_TOKENS = re.compile(r"(?:\s|<[^<>\s]+>)*")
_OPENING_TAG = re.compile(r"<([a-z][\w-]*)>")

Sample = tuple[Reply, Sequence[Token]]  # a reply, and the tokens of its answer


class IncompleteResponseError(Exception):
    """A response has no finished completion. `detail` quotes the server, and may contain a credential."""

    def __init__(self, summary: str, detail: str) -> None:
        super().__init__(summary)
        self.summary, self.detail = summary, detail


class _ContentPart(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    thinking: "str | list[_ContentPart] | None" = None
    refusal: str | None = None


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | list[_ContentPart | str] | msgspec.UnsetType | None = msgspec.UNSET
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    error: Any = None


class _Completion(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Any = None
    model: Any = None
    system_fingerprint: Any = None
    error: Any = None


class _Logprobs(msgspec.Struct):
    content: list[Token] | None = None


def parse_text_reply(body: bytes, stop: Any) -> Sample:
    """Return the reply in `body` and no tokens. `stop` is the request's field of that name."""
    return restore_reply_text(_parse_completion(body)[0], stop), []


def restore_reply_text(reply: Reply, stop: Any) -> Reply:
    """Return `reply`, with the text that the server moved to `reasoning` or removed as a `stop` string."""
    if not reply.cut_off:
        if not reply.text.strip() and reply.reasoning:  # the reasoning parser found no closing tag
            reply.text, reply.reasoning = reply.reasoning, ""
        reply.text += _get_omitted_closing_tag(reply.text, stop)
    return reply


def parse_sample(body: bytes) -> Sample:
    """Return the reply in `body` and the tokens of its answer, which exclude its reasoning."""
    reply, logprobs = _parse_completion(body)
    answer = remove_reasoning(reply.text)
    if answer is None or (reply.reasoning and not answer.strip() and reply.cut_off):
        return reply, []
    try:
        tokens = convert_to_type(logprobs, _Logprobs, "logprobs").content or []
        if answer.strip() and not any(token.top_logprobs for token in tokens):
            raise InputError("no token has top_logprobs")
        if not all(each.logprob < 1 for token in tokens for each in (token, *token.top_logprobs)):
            raise InputError("logprobs must be at most 0")
    except InputError as error:
        raise IncompleteResponseError("sent no log-probabilities", str(error)) from None
    generated = "".join(token.text for token in tokens)
    has_reasoning_tags = answer != reply.text or remove_reasoning(generated) != generated
    if not answer.strip():
        return reply, [] if has_reasoning_tags else tokens
    if not (has_reasoning_tags or reply.reasoning):
        return reply, tokens
    offset = generated.rfind(answer := answer.strip())
    if offset < 0 or not _TRAILING_SPECIAL_TOKENS.fullmatch(generated, offset + len(answer)):
        raise IncompleteResponseError("sent no log-probabilities", "logprobs do not cover the answer")
    token_ends = itertools.accumulate(len(token.text) for token in tokens)
    return reply, [token for token, end in zip(tokens, token_ends, strict=True) if end > offset]


def _parse_completion(body: bytes) -> tuple[Reply, Any]:
    """Return the reply in `body` and its raw `logprobs`, or raise IncompleteResponseError."""
    try:
        completion = msgspec.convert(json.loads(body), _Completion)  # `json` accepts lone surrogates
    except (ValueError, RecursionError):
        completion = _Completion()
    choice = completion.choices[0] if completion.choices else _Choice()
    if error := completion.error or choice.error:
        raise IncompleteResponseError("sent an error", error if isinstance(error, str) else json.dumps(error))
    reason, message = (choice.finish_reason or "").lower(), choice.message or _Message()
    if reason and reason not in _STOP_REASONS | _LENGTH_REASONS:
        raise IncompleteResponseError("aborted its reply", f"finish_reason is {choice.finish_reason}")

    text, reasoning = _split_content(message.content or "")
    text = text or message.refusal or ""
    reasoning = str(message.reasoning or message.reasoning_content or reasoning)
    # An empty reply is accepted only in a complete message that has a `finish_reason`.
    is_complete = message.content is not msgspec.UNSET or (message.role and reason in _LENGTH_REASONS)
    if not (text or (reason and (is_complete or reasoning or message.tool_calls))):
        raise IncompleteResponseError("sent no chat completion", body.decode(errors="replace"))
    text, reasoning = sanitize_text(text), sanitize_text(reasoning)
    return Reply(text, reason in _LENGTH_REASONS, reasoning, **_read_usage(completion)), choice.logprobs


def _read_usage(completion: _Completion) -> dict[str, Any]:
    """Return the token counts and server identifiers of `completion`, as fields of a `Reply`."""

    def get_count(name: str, details_name: str = "") -> int:
        usage = completion.usage if isinstance(completion.usage, dict) else {}
        details = usage.get(details_name)
        return _parse_token_count((isinstance(details, dict) and details.get(name)) or usage.get(name))

    def get_identifiers(value: Any) -> tuple[str, ...]:
        return (sanitize_text(value),) if value and isinstance(value, str) else ()

    return {
        "prompt_tokens": get_count("prompt_tokens"),
        "completion_tokens": get_count("completion_tokens"),
        "reasoning_tokens": get_count("reasoning_tokens", "completion_tokens_details"),
        "cached_tokens": get_count("cached_tokens", "prompt_tokens_details"),
        "served_models": get_identifiers(completion.model),
        "system_fingerprints": get_identifiers(completion.system_fingerprint),
    }


def _split_content(content: str | Sequence[_ContentPart | str]) -> tuple[str, str]:
    """Return the text and the reasoning of a message's `content`."""
    if isinstance(content, str):
        return content, ""
    text, reasoning = [], []
    for part in content:
        if isinstance(part, str):
            text.append(part)
        elif part.type in ("text", "output_text", "refusal"):
            text.append(part.text or part.refusal or "")
        else:
            reasoning.append(_split_content(part.thinking or part.text or "")[0])
    return "".join(text), "".join(reasoning)


def _parse_token_count(value: Any) -> int:
    """Return `value` as a count, or 0 if it is malformed: usage is only summed, so the reply stays valid."""
    try:
        count = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0
    return count if 0 <= count < 2**40 else 0


def _get_omitted_closing_tag(text: str, stop: Any) -> str:
    """Return the closing tag that `text` lacks because the server omits the `stop` string, or ""."""
    stops = [str(each).strip().lower() for each in (stop if isinstance(stop, list) else [stop]) if each]
    tail = text[-1000:].lower()
    for opening in reversed(list(_OPENING_TAG.finditer(tail))):
        closing = f"</{opening[1]}>"
        is_stop = any(each and (closing.startswith(each) or each.startswith(closing)) for each in stops)
        if is_stop and closing not in tail[opening.end() :]:
            return closing
    return ""
