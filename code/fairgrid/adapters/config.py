"""The configuration that all trainer adapters share."""

import dataclasses
import functools
import json
import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from fairgrid.errors import InputError
from fairgrid.files import convert_to_type
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompter import Prompter, get_prompter
from fairgrid.play.dialogue.prompting import Prompting, resolve_prompting
from fairgrid.suite.checksums import CHECKSUMS
from fairgrid.suite.derive import derive_suite
from fairgrid.suite.locate import load_suite
from fairgrid.suite.mixture import Mixture, get_member, list_epoch, parse_weights
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.split import Split
from fairgrid.suite.store import Suite
from fairgrid.user_code import import_module
from fairgrid.worlds.base import World


class _AdapterOptions(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The keys of a trainer's config. Fields of type Any may hold objects and are validated where used."""

    split: Literal["train", "validation"]
    suite: Any = DEFAULT_SUITE
    revision: str | None = None
    env: Any = None
    arguments: dict[str, Any] = {}  # world arguments; values that differ from the suite's derive a task set
    prompting: Any = None
    text_only: bool | None = None
    tag: str | None = None
    advantage: Any = None


CONFIG_KEYS = _AdapterOptions.__struct_fields__


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    """A trainer's validated options, with the suite loaded.

    Attributes:
        advantage: The policy whose exact advantage replaces the world's rewards, or None.
    """

    suite: Suite | Mixture
    split: str
    prompting: Prompting
    advantage: Any

    @property
    def tasks(self) -> Split:
        return self.suite[self.split]

    @property
    def epoch(self) -> Sequence[int]:
        """The index into `tasks` of each dataset row. A mixture's training tasks repeat by weight."""
        return list_epoch(self.tasks)

    def get_prompter(self, task_id: str) -> Prompter:
        """Return the prompter of the suite that contains `task_id`."""
        return get_prompter(get_member(self.suite, task_id), self.prompting)

    def make_dialogue(self) -> Dialogue:
        """Create a dialogue that rejects tasks of any other split."""
        return Dialogue(self.suite, self.split, prompting=self.prompting)


def parse_adapter_config(options: Mapping[str, Any]) -> AdapterConfig:
    """Validate the settings listed in docs/trainers.md, and load their suite."""
    label = f"fairgrid's settings ({', '.join(CONFIG_KEYS)})"
    parsed = convert_to_type(dict(options), _AdapterOptions, label)
    prompting = resolve_prompting(parsed.prompting, text_only=parsed.text_only, tag=parsed.tag)
    load_options = {"revision": parsed.revision, "env": parsed.env, "arguments": parsed.arguments}
    members = [(_load_member(suite, **load_options), weight) for suite, weight in parse_weights(parsed.suite)]
    keys = tuple((member, weight, member.world) for member, weight in members)
    suite = _get_cached_mixture(keys) if len(members) > 1 else members[0][0]
    return AdapterConfig(suite, parsed.split, prompting, parsed.advantage or None)


@functools.lru_cache(16)
def _get_cached_mixture(members: tuple[tuple[Suite, float, World], ...]) -> Mixture:
    """Mix suites, given with their weights. The worlds are only a key: equal suites can differ in theirs."""
    suites, weights, _ = zip(*members, strict=True)
    return Mixture(suites, weights)


def _load_member(suite: Any, revision: str | None, env: Any, arguments: dict[str, Any]) -> Suite:
    if isinstance(suite, Suite):
        return derive_suite(load_suite(suite, revision=revision, env=env), arguments)
    name = convert_to_type(str(suite) if isinstance(suite, os.PathLike) else suite, str, "suite")
    encoded_arguments = json.dumps(arguments, sort_keys=True)
    return _load_cached_suite(name, revision, env, encoded_arguments, _identify_sources(name, env))


def _identify_sources(suite: str, env: Any) -> Hashable:
    """Return a cache key that changes when the suite directory is replaced or the code of `env` is edited."""
    checksums = module = None
    with suppress(OSError):  # a shipped name or a Hub id
        checksums = (Path(suite).expanduser() / CHECKSUMS).read_bytes()
    if isinstance(env, str) and ":" in env:
        with suppress(InputError):  # `load_suite` reports it, if the world needs the class
            module = import_module(env.strip().rpartition(":")[0])  # a new object after an edit
    return checksums, module


@functools.lru_cache(16)
def _load_cached_suite(
    suite: str, revision: str | None, env: Any, arguments: str, sources: Hashable
) -> Suite:
    """Load and cache a suite, because some trainers create an env per episode. `sources` is only a key."""
    return derive_suite(load_suite(suite, revision=revision, env=env), json.loads(arguments))
