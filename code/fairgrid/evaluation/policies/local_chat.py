"""Prompts as a `transformers` model's own tokens and pixels."""

import datetime
import functools
import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import cachetools
import jinja2
import jinja2.meta
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.local_names import NameTokens, Tokens, tokenize_names
from fairgrid.evaluation.policies.local_resampling import ResamplingEncoder, is_resampling_processor
from fairgrid.play.dialogue.grammar import parse_reply
from fairgrid.play.dialogue.prompt import Content, Prompt, get_text_key

Inputs = dict[str, Any]

_REPLY_MARKER = "\ue000"  # stands for the reply while a template is rendered; no real text has it
_USER_TEXT = "\ue001"  # likewise for a user message
# For `strftime_now`, so that prompts do not change from day to day.
_TEMPLATE_DATE = datetime.date(2026, 1, 1)
_MAX_CACHED_CHARACTERS = 2**24
_RESERVED_VARIABLES = {"messages", "add_generation_prompt", "raise_exception", "strftime_now"}
_NAME_CONTEXT_LENGTH = 16  # characters before a name that may change how it is split into tokens
# For a text model that has no chat template.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ 'Reply: ' if message.role == 'assistant' }}{{ message.content }}\n\n{% endfor %}"
    "{{ 'Reply:' if add_generation_prompt }}"
)


class ChatEncoder:
    """Converts prompts to a model's inputs, and its output tokens to text.

    Args:
        model: The model's name, for error messages.
        processor: A vision model's processor or a text model's tokenizer.
        options: Keywords of the image processor, and variables of the chat template.

    Raises:
        InputError: A vision model has no chat template, or an option is unknown.
    """

    def __init__(self, model: str, processor: Any, options: Mapping[str, Any]) -> None:
        is_vision = isinstance(processor, transformers.ProcessorMixin)
        self.model_name, self.processor = model, processor if is_vision else None
        self.tokenizer: Any = processor.tokenizer if is_vision else processor
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        template = (self.processor and self.processor.chat_template) or self.tokenizer.chat_template
        if is_vision and not template:
            raise InputError(f"{model}: has no chat template, so the position of an image is undefined")
        self.template = template["default"] if isinstance(template, dict) else template or _PLAIN_TEMPLATE
        self.template = re.sub(
            r"""strftime_now\((['"])(.*?)\1\)""",
            lambda call: repr(_TEMPLATE_DATE.strftime(call[2])),
            self.template,
        )
        image_keys = set(processor.image_processor.valid_kwargs.__annotations__ if is_vision else ())
        template_keys = _find_template_variables(self.template) - set(self.tokenizer.special_tokens_map)
        if unknown := sorted(set(options) - image_keys - template_keys):
            raise InputError(
                f"{model}: has no option {unknown[0]!r}; its chat template takes {sorted(template_keys)}"
                + (f" and its image processor takes {sorted(image_keys)}" if is_vision else "")
            )
        self.options = {key: value for key, value in options.items() if key in image_keys}
        self._template_options = {key: value for key, value in options.items() if key in template_keys}
        control = {*self.tokenizer.all_special_tokens, getattr(self.processor, "image_token", "<image>")}
        added = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        self._control, self._reply_control = (
            re.compile("|".join(re.escape(str(token)) for token in tokens))
            for tokens in (control, control | added)
        )
        self._rendered_prompts = cachetools.LRUCache[Any, str](_MAX_CACHED_CHARACTERS, len)
        is_resampling = not self.options and is_resampling_processor(processor)
        self._resampling_encoder = (
            ResamplingEncoder(processor, self._call_processor) if is_resampling else None
        )
        self._tokenize_names = functools.lru_cache(4096)(functools.partial(tokenize_names, self.tokenizer))

    @property
    def settings(self) -> list[Any]:
        """Everything that determines the encoding of a prompt, as JSON data."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        pipeline = json.loads(backend.to_str()) if backend else {}
        return [
            self.template,
            self.tokenizer.get_vocab(),
            [pipeline.get(stage) for stage in ("normalizer", "pre_tokenizer", "model")],
            self.processor and self.processor.to_json_string(),
        ]

    def encode_for_generation(self, prompts: Sequence[Prompt]) -> Inputs:
        """Return a left-padded batch that ends where the model starts its reply."""
        return self._encode(prompts, list(map(self._render_prompt, prompts)))

    def encode_for_scoring(self, prompts: Sequence[Prompt]) -> tuple[Inputs, list[NameTokens]]:
        """Return a left-padded batch that ends just before a name, and each prompt's tokenized names."""
        self._reject_open_thought()
        texts = [self._render_prompt(prompt) + self._reply_prefix for prompt in prompts]
        names = [
            self._tokenize_names(text[-_NAME_CONTEXT_LENGTH:], prompt.actions)
            for text, prompt in zip(texts, prompts, strict=True)
        ]
        # Tokenizers join a space to the word after it, so it belongs to the name.
        return self._encode(prompts, [text.rstrip(" ") for text in texts]), names

    def encode_reply(self, reply: str, stop_token_ids: Sequence[int]) -> Tokens:
        """Return the tokens that the model must generate for `reply`, up to the stop token inclusive."""
        self._reject_open_thought()
        text = self._reply_prefix + reply + self._render_header(_REPLY_MARKER).rpartition(_REPLY_MARKER)[2]
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        end = next((index for index, token in enumerate(tokens) if token in stop_token_ids), None)
        return (*tokens, stop_token_ids[0]) if end is None else tuple(tokens[: end + 1])

    def _reject_open_thought(self) -> None:
        if self._starts_reply_in_thought:
            raise InputError(
                f"{self.model_name}: its chat template starts the reply inside a thought "
                f"({self._generation_header!r}), whose tokens are not an action; use free text without "
                """--choose or sft, or disable thinking, as with -S '{"enable_thinking": false}'"""
            )

    @functools.cached_property
    def _starts_reply_in_thought(self) -> bool:
        return _ends_in_thought(self._generation_header + self._reply_prefix)

    def decode_reply(self, tokens: Sequence[int]) -> str:
        """Decode generated tokens. Special tokens are kept, because they may delimit thoughts."""
        ignored = self.tokenizer.pad_token_id, self.tokenizer.bos_token_id
        return self.tokenizer.decode([token for token in tokens if token not in ignored]).strip()

    def is_unfinished_thought(self, reply: str) -> bool:
        """Whether the chat template opens a thought that `reply` does not close."""
        return _ends_in_thought(self._generation_header) and _ends_in_thought(self._generation_header + reply)

    @functools.cached_property
    def _generation_header(self) -> str:
        """The template's text between the last user message and a generated reply."""
        return self._render_header(None)

    @functools.cached_property
    def _reply_prefix(self) -> str:
        """What the template writes between the generation header and the content of a finished reply.

        For example a space, an empty thought, or the name of the final channel.
        """
        header, finished = (
            self._generation_header,
            self._render_header(_REPLY_MARKER).rpartition(_REPLY_MARKER)[0],
        )
        if finished.startswith(header):
            return finished.removeprefix(header)
        return "" if header[-1:].isspace() else finished[len(finished.rstrip(" ")) :]

    def _render_header(self, reply: str | None) -> str:
        prompt = Prompt("", _USER_TEXT, None, (), 0, system_role=False)
        return self._render(prompt, reply).rpartition(_USER_TEXT)[2]

    @cachetools.cachedmethod(
        operator.attrgetter("_rendered_prompts"), key=lambda _, prompt: get_text_key(prompt)
    )
    def _render_prompt(self, prompt: Prompt) -> str:
        return self._render(prompt, None)

    def _render(self, prompt: Prompt, reply: str | None) -> str:
        if prompt.pictures and not self.processor:
            raise InputError(f"{self.model_name} is a text model and cannot read images; add --text-only")
        messages = prompt.messages("transformers")
        if reply:
            messages.append({"role": "assistant", "content": reply})
        messages = [message | {"content": self.escape_content(**message)} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                add_generation_prompt=not reply,
                tokenize=False,
                **self._template_options,
            )
        except jinja2.TemplateError as error:
            remedy = "; if it has no system role, add --no-system-role" * prompt.system_role
            raise InputError(
                f"{self.model_name}: its chat template refuses the prompt: {error}{remedy}"
            ) from error

    def escape_content(self, role: str, content: Content) -> Content:
        """Return a message's content with the text of control tokens escaped."""
        # A resent reply may spell out <image> or an end of turn. A zero-width space keeps that as text.
        control = self._reply_control if role == "assistant" else self._control
        escape = functools.partial(control.sub, lambda token: f"{token[0][0]}\u200b{token[0][1:]}")
        if isinstance(content, str):
            if not self.processor:
                return escape(content)
            content = [{"type": "text", "text": content}]  # a processor's template may skip a plain string
        return [part | {"text": escape(part["text"])} if "text" in part else part for part in content]

    def _encode(self, prompts: Sequence[Prompt], texts: list[str]) -> Inputs:
        if self._resampling_encoder and prompts[0].pictures:
            return self._resampling_encoder.encode(prompts, texts)
        return self._call_processor(prompts, texts)

    def _call_processor(self, prompts: Sequence[Prompt], texts: list[str]) -> Inputs:
        # As in a processor's `apply_chat_template`, which adds a first token if the template did not.
        has_bos_token = self.tokenizer.bos_token and texts[0].startswith(self.tokenizer.bos_token)
        options = {
            "add_special_tokens": bool(self.processor and not has_bos_token),
            "padding": True,
            "padding_side": "left",
            "return_tensors": "pt",
        }
        if self.processor and prompts[0].pictures:
            images = [prompt.images for prompt in prompts]
            try:
                return dict(self.processor(text=texts, images=images, **options, **self.options))
            except (StrictDataclassError, TypeError, ValueError) as error:
                given = f" with {self.options}" if self.options else ""
                raise InputError(
                    f"{self.model_name}: its processor refuses the prompt{given}: {error}"
                ) from error
        return dict(self.tokenizer(texts, **options, return_token_type_ids=False))


def is_per_token(value: Any, inputs: Inputs) -> bool:
    """Whether `value` has an entry for each token of the batch, as its mask has."""
    shape = inputs["input_ids"].shape
    return torch.is_tensor(value) and not value.is_floating_point() and value.shape[:2] == shape


def _ends_in_thought(text: str) -> bool:
    return parse_reply(text, ()).cause == "unfinished_thought"


def _find_template_variables(template: str) -> set[str]:
    """The variables that a chat template reads from its caller."""
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # a tag that transformers adds
    try:
        syntax_tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return jinja2.meta.find_undeclared_variables(syntax_tree) - _RESERVED_VARIABLES
    except jinja2.TemplateError as error:
        raise InputError(f"the model's chat template is invalid: {error}") from error
