"""A `transformers` model in this process, as a policy."""

import functools
import importlib
import itertools
import json
import os
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairgrid.errors import InputError, LimitError, MissingDependencyError
from fairgrid.evaluation.policies.base import (
    Item,
    NoReplyError,
    PromptPolicy,
    Reply,
    Request,
    derive_random_numbers,
)
from fairgrid.evaluation.policies.local_record import read_model_record
from fairgrid.gc_control import disable_gc
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.validation import validate_float, validate_int

if TYPE_CHECKING:
    from torch.nn import Module

    from fairgrid.evaluation.policies.local_runner import Completion

DEFAULT_MAX_TOKENS = 512
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE, _SMALL_MODEL_BATCH_SIZE = 16, 32, 256
_MAX_SMALL_MODEL_PARAMETERS = 5_000_000


@contextmanager
def require_hf_extra() -> Iterator[None]:
    """Enclose imports from the `hf` extra, and turn an ImportError into a MissingDependencyError."""
    try:
        with disable_gc():  # collections are a fifth of the import time
            yield
    except ImportError as error:
        raise MissingDependencyError(
            f'a local model needs the "hf" extra: run `pip install ".[hf]"` in a clone ({error})'
        ) from error


def register_model_classes() -> None:
    """Let the Auto classes of `transformers` load a vision model that `fairgrid train --new-model` wrote.

    `LocalModel` and `run_training` do this themselves.
    """
    with require_hf_extra():
        importlib.import_module("fairgrid.evaluation.policies.tile_encoder")


def is_small_model(network: Any) -> bool:
    """Return whether `network` is so small that the overhead of a call outweighs its arithmetic."""
    return network.num_parameters() < _MAX_SMALL_MODEL_PARAMETERS


def validate_processor_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of `options`, or raise InputError unless it is a JSON object."""
    try:
        return json.loads(json.dumps(dict(options or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"processor_options must be a JSON object, got {options!r}") from error


class LocalModel(PromptPolicy):
    """A `transformers` text or vision model, run in this process in batches. It needs the `hf` extra.

    Pass it as the `policy` of `run_eval` or `run_probe`. The model is loaded once, and serves any number
    of runs. No code that comes with a model is run. For a model that `run_training` wrote, the prompting,
    `choose`, `max_tokens` and `processor_options` default to those of its training.

    Args:
        model: A Hub id, a directory that `save_pretrained` wrote (of a model or a PEFT adapter), or a
            `transformers` or PEFT model in memory, whose current weights are used.
        processor: The processor of a vision model or the tokenizer of a text model. A model in memory
            requires it; otherwise the default is the saved one.
        choose: Whether to take the probability of each name in `Prompt.actions`, in place of free text.
        max_tokens: The longest free-text reply; 512 by default. A reply that is cut off is invalid.
        temperature: 0 takes the most likely token or name. The default is 0 for text and 1 with `choose`.
        batch_size: The maximum number of prompts in one forward pass. The default is 16 on a CPU, 32 on a
            GPU, and 256 for a model with under 5 million parameters.
        processor_options: Keywords of the image processor, such as `{"do_image_splitting": False}`, and
            variables of the chat template, such as `{"enable_thinking": False}`.
        revision: The commit, branch or tag, when `model` is a Hub id.
        device: A torch device. The default is the GPU, if there is one.
        dtype: "float32" (the default on a CPU), "bfloat16", "float16" or "auto" (as saved; a GPU's default).
        seed: With each turn's key, it fixes the samples of free text at a temperature above 0.

    Attributes:
        sha256: The hash of the weights, adapters, configuration, tokenizer, chat template and image
            settings. For a model in memory it is computed on each access.
        sees_pictures: False for a text model.

    Raises:
        InputError: An argument is invalid, or the model cannot be loaded.
        MissingDependencyError: The `hf` extra is not installed.
    """

    name = "local"
    resumes_episodes = True

    def __init__(
        self,
        model: "str | os.PathLike[str] | Module",
        *,
        processor: Any = None,
        choose: bool | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        batch_size: int | None = None,
        processor_options: Mapping[str, Any] | None = None,
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        seed: int = 0,
    ) -> None:
        for name, count in ("max_tokens", max_tokens), ("batch_size", batch_size):
            if count is not None:
                validate_int(name, count, start=1)
        if temperature is not None:
            validate_float("temperature", temperature, minimum=0)
        options = validate_processor_options(processor_options)
        with require_hf_extra():
            from fairgrid.evaluation.policies.local_encoder_cache import cache_encoder_outputs
            from fairgrid.evaluation.policies.local_identity import compute_model_digest
            from fairgrid.evaluation.policies.local_runner import ModelRunner
            from fairgrid.evaluation.policies.local_weights import load_model, unwrap_model

        if isinstance(model, str | os.PathLike):
            self.model, self._is_caller_owned = os.fspath(model), False
            location = str(Path(model).expanduser()) if self.model.startswith("~") else self.model
            network, processor = load_model(location, revision, device, dtype, processor)
        else:
            network, processor = unwrap_model(model, processor)
            self.model, self._is_caller_owned = type(network).__name__, True
            for name, value in ("revision", revision), ("device", device), ("dtype", dtype):
                if value is not None:
                    raise InputError(f"{name} must be None for a model in memory, got {value!r}")
        record = read_model_record(model, revision)
        options = record.processor_options | options
        self.runner = ModelRunner(self.model, network, processor, options)
        self._compute_digest = functools.partial(compute_model_digest, network, self.runner.chat)
        self._sha256 = None if self._is_caller_owned else self._compute_digest()
        self.scores_choices = bool(record.prompting and record.prompting.choose) if choose is None else choose
        self.prompting = record.prompting and record.prompting.replace(choose=self.scores_choices)
        self.sees_pictures = self.runner.chat.processor is not None
        self.temperature = float(self.scores_choices if temperature is None else temperature)
        self._max_tokens, self._seed = max_tokens or record.max_tokens or DEFAULT_MAX_TOKENS, seed
        self.samples_text = not self.scores_choices and self.temperature > 0
        self.is_deterministic = not self.samples_text
        is_cpu = network.device.type == "cpu"
        large_model_batch_size = _CPU_BATCH_SIZE if is_cpu else _GPU_BATCH_SIZE
        is_small = is_small_model(network)
        self.batch_size = batch_size or (_SMALL_MODEL_BATCH_SIZE if is_small else large_model_batch_size)
        self.sampling = {
            "choose": self.scores_choices,
            "temperature": self.temperature,
            "dtype": str(network.dtype).removeprefix("torch."),
            **({} if self.scores_choices else {"max_tokens": self._max_tokens}),
            **({"processor_options": options} if options else {}),
        }
        # A GPU encodes an image in less time than hashing it takes.
        if self.sees_pictures and is_cpu and not self._is_caller_owned:
            cache_encoder_outputs(network)
        self._lock = threading.Lock()  # the prefix cache serves one batch at a time

    @property
    def sha256(self) -> str:  # type: ignore[override]
        return self._sha256 or self._compute_digest()

    def prepare_request(self, items: Sequence[Item]) -> Request:
        seeds = [derive_random_numbers(self._seed, item.key)[0] for item in items if self.samples_text]
        return functools.partial(self.generate_replies, [item.prompt() for item in items], seeds)

    def generate_replies(
        self, prompts: list[Prompt], seeds: Sequence[int] | None = None
    ) -> list[Reply | NoReplyError]:
        seeds = seeds or [secrets.randbits(63) for _ in prompts]
        return [completion.reply for completion in self.complete(prompts, seeds)]

    def complete(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> "list[Completion]":
        import torch

        from fairgrid.evaluation.policies.local_forward import use_eval_mode
        from fairgrid.evaluation.policies.local_runner import merge_prompts

        distinct, rows = merge_prompts(prompts)
        try:
            with self._lock, torch.no_grad(), use_eval_mode(self.runner.network):
                if self._is_caller_owned:
                    self.runner.clear_prefix_cache()  # the weights may have been updated
                if not self.samples_text:
                    completions = self._complete_in_batches(distinct, [0] * len(distinct))
                    return [completions[row] for row in rows]
                order = sorted(range(len(rows)), key=rows.__getitem__)  # equal prompts share a batch
                sampled = self._complete_in_batches([prompts[i] for i in order], [seeds[i] for i in order])
                return [completion for _, completion in sorted(zip(order, sampled, strict=True))]
        except torch.OutOfMemoryError as error:
            raise LimitError(f"batch_size={self.batch_size} does not fit in memory; lower it") from error

    def _complete_in_batches(self, prompts: list[Prompt], seeds: list[int]) -> "list[Completion]":
        batches = zip(*(itertools.batched(each, self.batch_size) for each in (prompts, seeds)), strict=True)
        return [
            completion
            for batch, batch_seeds in batches
            for completion in (
                self.runner.choose(batch, self.temperature)
                if self.scores_choices
                else self.runner.generate(batch, batch_seeds, self._max_tokens, self.temperature)
            )
        ]
