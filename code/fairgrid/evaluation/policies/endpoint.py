"""A model behind an OpenAI-compatible endpoint, as a policy."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import CHOICE_MAX_TOKENS, PromptPolicy, Reply
from fairgrid.evaluation.policies.chat_client import ChatClient
from fairgrid.evaluation.policies.choosing import choose_name
from fairgrid.evaluation.policies.completions import Sample, parse_sample, parse_text_reply
from fairgrid.evaluation.policies.credentials import mask_credentials
from fairgrid.evaluation.policies.truncation import detect_truncation
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.validation import validate_float

_RESERVED_FIELDS = ("model", "messages", "stream", "n")
_TOP_LOGPROBS = 20  # the maximum of OpenAI and vLLM


@dataclass(frozen=True)
class Endpoint:
    """A model served by an OpenAI-compatible API, to pass as a policy.

    Args:
        model: The `model` field of each request.
        base_url: The URL of the API; by default OPENAI_BASE_URL.
        sampling: Further fields of each request, such as `max_tokens` and `temperature`.
        api_key: The API key; by default OPENAI_API_KEY.
        timeout: The seconds allowed for one whole request and its response.
        retries: How many times to repeat a request that returns no finished completion.
        choose: Prompt for a bare action name, and read the probability of each name from the server's
            log-probabilities.
    """

    model: str
    base_url: str | None = field(default=None, repr=False)
    sampling: Mapping[str, Any] = field(default_factory=dict, repr=False)
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600
    retries: int = 5
    choose: bool = False


class EndpointPolicy(PromptPolicy):
    """The `Policy` that sends the requests of an `Endpoint`."""

    name = "endpoint"
    concurrency = 32
    benefits_from_concurrency = resumes_episodes = True

    def __init__(self, endpoint: Endpoint) -> None:
        try:
            sampling = json.loads(json.dumps(dict(endpoint.sampling), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"sampling arguments must be JSON: {error}") from error
        if reserved := [name for name in _RESERVED_FIELDS if name in sampling]:
            raise InputError(f"sampling arguments cannot set {', '.join(reserved)}")
        if names := [name for name, value in mask_credentials(sampling).items() if value != sampling[name]]:
            raise InputError(
                f"sampling arguments are stored with the run, and {', '.join(names)} holds a credential or "
                "HTTP headers; pass the key with --api-key-var (api_key=) or in the base URL"
            )
        if endpoint.choose and sampling.get("temperature") is None:
            sampling["temperature"] = 1
        self.model, self.sampling, self.scores_choices = endpoint.model, sampling, endpoint.choose
        temperature = sampling.get("temperature")
        if temperature is not None:
            validate_float("temperature", temperature, 0)
        self.samples_text = not self.scores_choices and temperature != 0
        self._fields = {"model": self.model} | (
            _add_logprob_fields(sampling) if self.scores_choices else sampling
        )
        self._client = ChatClient(endpoint.base_url, endpoint.api_key, endpoint.timeout, endpoint.retries)
        self.server = self._client.server

    def generate_replies(self, prompts: list[Prompt]) -> list[Reply]:
        return list(map(self._request_reply, prompts))

    def _request_reply(self, prompt: Prompt) -> Reply:
        body = self._fields | {"messages": prompt.messages()}
        parse_body = (
            parse_sample
            if self.scores_choices
            else functools.partial(parse_text_reply, stop=body.get("stop"))
        )

        def request_sample(sample_index: int) -> Sample:
            seed = body.get("seed")  # a fixed seed would repeat the first sample
            fields = {"seed": seed + sample_index} if isinstance(seed, int) else {}
            reply, tokens = self._client.request_completion(body | fields, parse_body)
            if failure := detect_truncation(prompt, reply.prompt_tokens):
                raise failure
            return reply, tokens

        if self.scores_choices:
            return choose_name(request_sample, prompt.actions, self.sampling["temperature"])
        return request_sample(0)[0]

    def get_keys(self) -> list[str]:
        return self._client.keys

    def close(self) -> None:
        self._client.close()


def _add_logprob_fields(sampling: dict[str, Any]) -> dict[str, Any]:
    """Request log-probabilities at temperature 1, because only some servers scale them by temperature."""
    limit = {} if "max_completion_tokens" in sampling else {"max_tokens": CHOICE_MAX_TOKENS}
    return limit | {"top_logprobs": _TOP_LOGPROBS, "top_p": 1, **sampling, "logprobs": True, "temperature": 1}
