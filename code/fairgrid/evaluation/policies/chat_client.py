"""An HTTP client for chat completions, with retries, timeouts and redaction of credentials."""

import asyncio
import base64
import email.utils
import functools
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from fairgrid.errors import InputError, MissingDependencyError
from fairgrid.evaluation.policies.base import NoReplyError, format_excerpt
from fairgrid.evaluation.policies.completions import IncompleteResponseError, Sample
from fairgrid.evaluation.policies.credentials import MIN_KEY_LENGTH, Redactor
from fairgrid.progress import print_notice
from fairgrid.validation import validate_int

KEY_VARIABLE = "OPENAI_API_KEY"
MAX_RETRY_AFTER = 3600.0
_INITIAL_DELAY, _MAX_DELAY = 0.1, 8.0
_MIN_ANNOUNCED_DELAY = 2.0
_TOO_MANY_REQUESTS = 429
_MAX_ERROR_LENGTH = 100_000  # characters that are redacted, of which only the first are shown
_RETRY_DELAY = re.compile(r'retryDelay\\*"\s*:\s*\\*"(\d+(?:\.\d+)?)s')  # Gemini's, in the response body
_PLACEHOLDER_KEY = re.compile(r".{,5}|[A-Za-z]{,7}")  # such as "EMPTY"; redacting it would corrupt replies

ResponseParser = Callable[[bytes], Sample]

# A pattern in a server's error message -> the option that avoids the error.
_ADVICE = {
    r"max_tokens.{0,80}support|support.{0,80}max_tokens|use .?max_completion_tokens": (
        """in place of -t, give -S '{"max_completion_tokens": N}'"""
    ),
    r"(system|developer).{0,40}(not (support|enabled|allowed)|unsupported)"
    r"|(not support|unsupported).{0,60}system|roles must alternate": (
        "for a model with no system role, add --no-system-role (system_role=False)"
    ),
    r"logprobs": """if they are limited, give -S '{"top_logprobs": 5}'; if absent, drop --choose""",
    r"at most \d+ image|too many images": "add --text-only",
    r"context (length|window|size)": "lower -t, or raise the server's context length",
    r"multi-?modal|image.{0,60}support|support.{0,60}image": "if it takes no images, add --text-only",
    r"temperature.{0,80}support|support.{0,80}temperature": "leave -T out",
}
# Takes precedence for a request that has examples or earlier turns.
_MULTI_TURN_ADVICE = {
    r"at most \d+ image|too many images|context (length|window|size)": "lower --history, --shots or -t"
}


class ChatClient:
    """A thread-safe client. Requests run on one event loop, where a timeout can cancel them mid-response."""

    def __init__(self, base_url: str | None, api_key: str | None, timeout: float, retries: int) -> None:
        url = _parse_base_url(base_url or os.environ.get("OPENAI_BASE_URL"))
        key = (api_key or os.environ.get(KEY_VARIABLE, "")).strip()
        if not re.fullmatch("[!-~]*", key):
            raise InputError("api_key must be printable ASCII without spaces, to be valid in an HTTP header")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a number of seconds > 0, got {timeout!r}")
        self._timeout, self._retries = timeout, validate_int("retries", retries, 2**31)
        try:
            import httpx
            import openai
        except ImportError as error:
            raise MissingDependencyError(
                'a model needs the "openai" extra: run `pip install ".[openai]"` in a clone'
            ) from error

        self.server = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        secrets = _extract_secrets(url, key)
        path_segments = [segment for segment in url.path.split("/") if len(segment) >= MIN_KEY_LENGTH]
        # Other parts of the URL are excluded, because a path or a query may repeat the model's name.
        self.keys = [each for each in (key, unquote(url.password or "")) if len(each) >= MIN_KEY_LENGTH]
        self._error_redactor = Redactor([*secrets, *path_segments])
        self._reply_redactor = Redactor(each for each in secrets if not _PLACEHOLDER_KEY.fullmatch(each))
        self._ssl_context = httpx.create_ssl_context()
        self._make_client = functools.partial(
            openai.AsyncOpenAI,
            base_url=url._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key=key or "none",  # a local server needs no key, but the client does
            timeout=None,
            max_retries=0,
        )
        # One client per connection, because a pool of 64 takes ten times as long to find an idle one.
        self._idle_clients: list[openai.AsyncOpenAI] = []
        self._success_count = 0
        self._paused_until = 0.0  # a server's Retry-After pauses every request
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def request_completion(self, body: dict[str, Any], parse_body: ResponseParser) -> Sample:
        """Send `body` until `parse_body` accepts a response, or raise NoReplyError after the last retry."""
        request = self._request_with_retries(body, parse_body)
        reply, tokens = asyncio.run_coroutine_threadsafe(request, self._loop).result()
        redact_text = self._reply_redactor.redact_text
        reply.text, reply.reasoning = redact_text(reply.text), redact_text(reply.reasoning)
        reply.served_models = tuple(map(redact_text, reply.served_models))
        reply.system_fingerprints = tuple(map(redact_text, reply.system_fingerprints))
        return reply, tokens

    async def _request_with_retries(self, body: dict[str, Any], parse_body: ResponseParser) -> Sample:
        import openai

        attempt_count, delay, seen_success_count = 0, _INITIAL_DELAY, self._success_count
        while True:
            while (remaining := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            attempt_count, status, retry_after = attempt_count + 1, 0, None
            try:
                reply = parse_body(await self._post_request(body))
                self._success_count += 1
                return reply
            except IncompleteResponseError as error:
                failure = self._build_failure(error.summary, error.detail, body)
            except openai.APIStatusError as error:
                status, response = error.status_code, error.response
                body_delays = map(float, _RETRY_DELAY.findall(response.text))
                retry_after = max([_parse_retry_after(response.headers) or 0, *body_delays]) or None
                # These bodies often quote a part of the key that is too short to be redacted.
                detail = "check the API key" if status in (401, 403) else response.text
                failure = self._build_failure(f"answered {status}", detail, body)
            except openai.APIError as error:
                failure = self._build_failure("did not answer", str(error.__cause__ or error), body)
            except TimeoutError:
                failure = self._build_failure("did not answer", f"timed out after {self._timeout:g} s", body)
            if retry_after is not None and retry_after > MAX_RETRY_AFTER:
                raise NoReplyError(f"{failure}, and asks for a wait of {retry_after:,.0f} s")
            if status == _TOO_MANY_REQUESTS and self._retries and self._success_count > seen_success_count:
                # While other requests succeed, a rate limit acts as a queue and uses no retries.
                attempt_count, seen_success_count = 0, self._success_count
            if attempt_count > self._retries:
                raise failure
            if retry_after is not None:
                self._pause_requests(retry_after, status)
                continue
            await asyncio.sleep(delay * random.uniform(0.75, 1))
            # A 4xx status before any success probably means an invalid request, so there is no backoff.
            if self._success_count or not 400 <= status < _TOO_MANY_REQUESTS:
                delay = min(4 * delay, _MAX_DELAY)

    async def _post_request(self, body: dict[str, Any]) -> bytes:
        import openai

        if not self._idle_clients:
            connection = openai.DefaultAsyncHttpxClient(verify=self._ssl_context)
            self._idle_clients.append(self._make_client(http_client=connection))
        client = self._idle_clients.pop()
        try:
            async with asyncio.timeout(self._timeout):
                # The typed `chat.completions.create` is slower, and accepts malformed responses.
                return await client.post("/chat/completions", cast_to=bytes, body=body)
        finally:
            self._idle_clients.append(client)

    def _pause_requests(self, retry_after: float, status: int) -> None:
        now = time.monotonic()
        if now + retry_after - max(self._paused_until, now) >= _MIN_ANNOUNCED_DELAY:
            print_notice(f"{self.server} answered {status} with a retry delay: waiting {retry_after:,.0f} s")
        self._paused_until = max(self._paused_until, now + retry_after)

    def _build_failure(self, summary: str, detail: str, body: dict[str, Any]) -> NoReplyError:
        excerpt = detail[:2000].lower()
        is_multi_turn = any(message["role"] == "assistant" for message in body["messages"])
        rules = (_MULTI_TURN_ADVICE if is_multi_turn else {}) | _ADVICE
        advice = next((f" ({text})" for pattern, text in rules.items() if re.search(pattern, excerpt)), "")
        detail = self._error_redactor.redact_text(detail.strip()[:_MAX_ERROR_LENGTH])
        return NoReplyError(f"{self.server} {summary}: {format_excerpt(detail)}{advice}")

    def close(self) -> None:
        async def cancel_requests() -> None:
            pending = asyncio.all_tasks() - {asyncio.current_task()}
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            for client in self._idle_clients:
                await client.close()

        asyncio.run_coroutine_threadsafe(cancel_requests(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the retry delay in seconds from `retry-after-ms`, or from `retry-after` as a number or date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 < (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        seconds = email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
        return seconds if seconds > 0 else None
    return None


def _parse_base_url(base_url: str | None) -> SplitResult:
    example = "such as http://localhost:8000/v1"
    if not base_url:  # the client would fall back to a hosted service that the user did not choose
        raise InputError(f"a model needs --base-url or OPENAI_BASE_URL, {example}")
    try:
        url = urlsplit(base_url.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.path:
            return url
    except ValueError:
        pass
    raise InputError(f"base_url must be an http or https URL, {example}")  # the value may hold a password


def _extract_secrets(url: SplitResult, key: str) -> list[str]:
    """Return `key` and every part of `url` that may be a credential."""
    user, password = url.username or "", url.password or ""
    url_parts = [user, password, *(pair.partition("=")[2] for pair in url.query.split("&"))]
    basic_auth = base64.b64encode(unquote(f"{user}:{password}").encode()).decode() if user or password else ""
    return sorted({key, basic_auth, *url_parts, *map(unquote, url_parts)} - {""})
