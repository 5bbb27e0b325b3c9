"""The records of a run directory and their readers. Every later release must read these formats."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import InputKind, Reply
from fairgrid.evaluation.policies.credentials import mask_credentials
from fairgrid.files import convert_to_type, parse_json, read_json, read_lines
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.manifest import Count
from fairgrid.suite.tasks import compute_sha256

FORMAT: Literal[2] = 2
SETTINGS_FILE, SUMMARY_FILE = "run.json", "summary.json"
EPISODES_FILE, TURNS_FILE = "episodes.jsonl", "unfinished.jsonl"
ANSWERS_FILE, SCORES_FILE = "answers.jsonl", "scores.jsonl"
MAX_EPISODES = 10**6
MAX_EPISODE_BYTES = 2**30  # thousands of steps, each with long reasoning
_RECORD_START = b'{"format":'

_PositiveCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_EPISODES)]
_Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
RunKind = Literal["episodes", "exact", "probe"]
Labels = dict[str, str | int | float]


class Job(NamedTuple):
    """The identifier of an episode within a run."""

    task_id: str
    rollout: int


class SuiteSource(msgspec.Struct):
    """The information needed to load a run's suite again."""

    name: str
    location: str  # a shipped name, a Hub id, or a directory (see suite/locations.py)
    revision: str | None
    arguments: dict[str, Any]  # the env arguments of a derived task set


class Conditions(msgspec.Struct):
    """Everything that a result depends on. A run directory never mixes different conditions."""

    suite_digest: str
    protocol: str
    split: Literal["train", "validation"]
    policy: str  # oracle, random, epsilon:E, endpoint, local, or a callable's name
    policy_sha256: str | None  # of a function's code, or of a local model's weights
    # "prompt": the model was sent exactly our prompts. "own": a callable was handed them, and may have
    # built its own. "state": a built-in policy read the state.
    policy_input: InputKind
    model: str | None
    sampling: dict[str, Any]
    prompt: str  # the prompt version
    prompting: Prompting
    system_prompt: str
    seed: int
    questions: dict[str, Any] = {}  # of a probe: `ProbeSet.selection`
    world_sha256: str | None = None  # `World.code_sha256`: the user code of a hosted world


class RunSettings(msgspec.Struct):
    """The contents of run.json."""

    format: int
    fairgrid: str
    kind: RunKind
    suite: SuiteSource
    conditions: Conditions
    tasks: _PositiveCount  # or a probe's states per question
    rollouts: _PositiveCount
    server: str | None  # scheme, host and port only
    labels: Labels = {}
    first_request: list[dict[str, Any]] = []  # its messages, with a placeholder for each image
    task_ids: list[str] | None = None  # the user's selection, of which `tasks` are played; None for the split

    @property
    def task_selection(self) -> str | None:
        """The SHA-256 of `task_ids`, or None if the tasks are a random sample of the split."""
        return None if self.task_ids is None else compute_sha256(" ".join(sorted(self.task_ids)).encode())

    @property
    def policy_name(self) -> str:
        return self.conditions.model or self.conditions.policy

    @property
    def prompting(self) -> Prompting:
        return self.conditions.prompting


class TurnRecord(msgspec.Struct):
    """A line of unfinished.jsonl: one reply in an episode that has not ended."""

    format: Literal[1, 2]
    task_id: str
    rollout: int
    index: int = msgspec.field(name="step")  # from 0; in format 1, turns and steps were the same
    reply: Reply


class EpisodeRecord(msgspec.Struct, omit_defaults=True):
    """A line of episodes.jsonl. A turn is one reply, and a step is one action."""

    format: Literal[1, 2]
    suite_digest: str
    task_id: str
    rollout: Count
    success: bool
    reward: float
    steps: Count
    invalid: Count  # turns
    metrics: dict[str, float]
    prompt_tokens: Count
    completion_tokens: Count
    actions: list[str | None]  # of each step; None for an invalid reply
    replies: list[str]  # of each turn
    cut_off: list[int] = []  # the turns, from 0, whose reply hit the token limit
    reasoning: list[str] = []  # of each turn, if the server sent any
    turn_steps: list[int] = []  # how many steps each turn took, unless each took one
    invalid_causes: dict[str, int] = {}
    probabilities: list[list[float] | None] = []  # of each turn, if any action was sampled from them
    completions: list[str] = []  # the model's own text of each turn, if `replies` holds sampled actions
    reasoning_tokens: Count = 0
    cached_tokens: Count = 0
    served_models: list[str] = []
    system_fingerprints: list[str] = []

    @property
    def job(self) -> Job:
        return Job(self.task_id, self.rollout)

    @property
    def turns(self) -> int:
        return len(self.turn_steps) or self.steps

    @property
    def steps_by_turn(self) -> list[int]:
        return self.turn_steps or [1] * self.steps


class StateAnswer(msgspec.Struct, omit_defaults=True):
    """A line of an exact run's answers.jsonl: the action distribution in one state."""

    format: Literal[2]
    state: str  # its `state_key`
    probabilities: list[_Probability]  # of each action, then of an invalid reply
    reply: str | None = None  # the text, if the probabilities were parsed from it
    cut_off: bool = False
    cause: str | None = None  # if the reply is invalid with probability 1
    reasoning: str = ""
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    completion: str = ""  # the model's own text, where the probabilities are not read from it
    reasoning_tokens: Count = 0
    cached_tokens: Count = 0
    served_models: list[str] = []
    system_fingerprints: list[str] = []


class ExactScore(msgspec.Struct):
    """A line of scores.jsonl: the expected scores on one task."""

    format: Literal[2]
    task_id: str
    success: float
    reward: float
    steps: float
    invalid: float
    metrics: dict[str, float]
    reached: dict[str, float]  # the probability of ever reaching each milestone


def read_settings(directory: Path, filename: str = SETTINGS_FILE) -> RunSettings:
    """Read run.json, and convert it from any earlier format."""
    path = directory / filename
    if not path.exists():
        raise InputError(f"{directory}: not a run directory: it has no {SETTINGS_FILE}")
    stored = read_json(path, dict[str, Any])
    stored_format = stored.get("format")
    if isinstance(stored_format, int) and stored_format > FORMAT:
        raise InputError(f"{path}: format must be at most {FORMAT}, got {stored_format}; upgrade fairgrid")
    if stored_format == 1 and isinstance(conditions := stored.get("conditions"), dict):
        text_only = conditions.get("prompt") == "fairgrid-text-v1"
        prompting = {"text_only": text_only, "tag": conditions.get("tag"), "grammar": 1}
        name = str(conditions.get("policy"))
        is_built_in = name in ("oracle", "random") or name.startswith("epsilon:")
        policy_input = "state" if is_built_in else "prompt" if name == "endpoint" else "own"
        conditions |= {"prompting": prompting, "policy_input": policy_input}
        stored["kind"] = "episodes"
    settings: RunSettings = convert_to_type(stored, RunSettings, str(path))
    settings.conditions.sampling = mask_credentials(settings.conditions.sampling)  # older runs may hold keys
    return settings


def is_truncated_record(line: bytes) -> bool:
    """Return whether `line` is a prefix of a record, as left by a killed process or a full disk."""
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except msgspec.DecodeError:
        # Several records without newlines are corruption, and must not be dropped as one truncated record.
        return _RECORD_START.startswith(line[: len(_RECORD_START)]) and line.count(_RECORD_START) < 2
    return False


def has_unterminated_line(path: Path) -> bool:
    """Return whether the last line of `path` lacks its newline."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        return file.read(1) not in (b"", b"\n")


def read_records(path: Path, record_type: type) -> Iterator[tuple[str, Any]]:
    """Yield "path:line" and the record of each line. A truncated last record is skipped."""
    lines = read_lines(path, MAX_EPISODE_BYTES) if path.exists() else iter(())
    for number, line in lines:
        location = f"{path}:{number}"
        try:
            record = parse_json(line, location, record_type)
        except InputError:
            if is_truncated_record(line) and has_unterminated_line(path) and next(lines, None) is None:
                return
            raise
        yield location, record


def read_episodes(
    directory: Path, settings: RunSettings, task_ids: Sequence[str]
) -> Iterator[tuple[str, EpisodeRecord]]:
    """Yield the location and record of each episode, which must be unique and belong to the run."""
    planned_ids, locations = set(task_ids), dict[Job, str]()
    for location, episode in read_records(directory / EPISODES_FILE, EpisodeRecord):
        if episode.suite_digest != settings.conditions.suite_digest:
            raise InputError(f"{location}: the episode is of another suite than {SETTINGS_FILE} records")
        description = f"rollout {episode.rollout} of task {episode.task_id[:12]!r}"
        if episode.task_id not in planned_ids or episode.rollout >= settings.rollouts:
            raise InputError(f"{location}: {description} is not part of this run")
        if locations.setdefault(episode.job, location) != location:
            raise InputError(f"{location}: {description} is already at {locations[episode.job]}")
        yield location, episode


def read_answers(directory: Path, action_count: int | None = None) -> Iterator[tuple[str, StateAnswer]]:
    """Yield the location and record of each answer of an exact run, whose states must be unique."""
    locations = dict[str, str]()
    for location, answer in read_records(directory / ANSWERS_FILE, StateAnswer):
        if locations.setdefault(answer.state, location) != location:
            raise InputError(f"{location}: this state is already answered at {locations[answer.state]}")
        if abs((total := sum(answer.probabilities)) - 1) > 1e-9:
            raise InputError(f"{location}: the probabilities must sum to 1, got {total}")
        if action_count and (count := len(answer.probabilities)) != action_count + 1:
            raise InputError(f"{location}: expected {action_count + 1} probabilities, got {count}")
        yield location, answer


def read_probabilities(directory: Path) -> dict[str, list[float]]:
    """Return an exact run's probabilities of each action and of an invalid reply, by `state_key`."""
    return {answer.state: answer.probabilities for _, answer in read_answers(directory)}
