"""`load_trajectories`: validating episodes from any supported source into `Trajectories`."""

import array
import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.evaluation.runs.log import read_settings
from fairgrid.evaluation.runs.tasks import get_run_task_ids, load_run_suite
from fairgrid.evaluation.trajectories import formats, run_directories
from fairgrid.oracle.layouts import StepLayoutDetector
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.trajectories import ActionCodes, Numbers, Trajectories, is_missing, join_trajectories
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import EnvLike

TrajectoriesLike = Trajectories | str | os.PathLike[str] | Iterable[Mapping[str, Any]]
# An exact run has no episodes, so groups of them are sampled from its probabilities.
_SAMPLED_GROUP_SIZE, _SAMPLED_GROUP_COUNT, _MIN_GROUPS_PER_TASK = 8, 1024, 4
_UNKNOWN_POLICY_REASON = (
    "a sampled run does not hold its model's answer in every state. Run it with `fairgrid eval --exact` "
    "(and --choose) and grade that run; if it needs a clock or history, use `fairgrid.branch_advantages`"
)


def load_trajectories(
    source: TrajectoriesLike,
    suite: SuiteLike | None = None,
    *,
    revision: str | None = None,
    field: str | None = None,
    numbers: Numbers | None = None,
    env: EnvLike | None = None,
) -> Trajectories:
    """Load and validate episodes. Each has `task_id` and `actions`, and optionally `credit` and `group`.

    Other fields are ignored.

    Args:
        source: A JSON Lines, JSON or Parquet file, a directory of such files, a run directory, a list of
            dicts or a data frame. For an exact run, episodes are sampled from its stored probabilities.
        suite: The suite of the tasks. The default is a run's own suite, and otherwise doorkey-8x8.
        revision: The commit, branch or tag, when `suite` is a Hub id.
        field: The name of the credit field, which is then required; by default an optional `credit`.
        numbers: Whether an action given as a number is an "index" or a "native" id.
        env: The class that a hosted world may run, or its "FILE.py:Class".

    Returns:
        The validated episodes.

    Raises:
        InputError: `source` has no episodes, an invalid episode, or one row per step. The message names the
            line, or the row counted from 0.
    """
    if isinstance(source, Trajectories):
        return source if env is None else replace(source, suite=source.suite.with_env(env))
    if field in formats.RESERVED_FIELDS:
        raise InputError(f"field must not be one of {', '.join(formats.RESERVED_FIELDS)}, got {field!r}")
    credit_field, name = field or "credit", "trajectories"
    suite = None if suite is None else load_suite(suite, revision=revision, env=env)
    if not isinstance(source, str | os.PathLike):
        records = formats.read_rows(source, name, credit_field)
    elif run_directory := run_directories.find_run_directory(path := Path(source).expanduser()):
        return _load_run(run_directory, suite, field, env)
    else:
        read_path = formats.read_directory if path.is_dir() else formats.read_file
        name, records = str(path), read_path(path, credit_field)
    suite = suite or load_suite(DEFAULT_SUITE, revision=revision)
    episodes = _validate_records(records, suite, numbers, field)
    if not len(episodes):
        raise InputError(f"{name}: there are no episodes")
    return episodes


def _load_run(directory: Path, suite: Suite | None, field: str | None, env: EnvLike | None) -> Trajectories:
    settings = read_settings(directory)
    if settings.kind == "probe":
        raise InputError(f"{directory}: holds a probe, which has no episodes")
    suite = load_run_suite(directory, settings, suite, env)
    task_ids = sorted(get_run_task_ids(suite, settings))
    if settings.kind == "exact":
        if field:
            raise InputError(f"{directory}: an exact run has no episodes, and so no `{field}`")
        rollouts = _SAMPLED_GROUP_SIZE * max(_MIN_GROUPS_PER_TASK, _SAMPLED_GROUP_COUNT // len(task_ids))
        table_policy = run_directories.load_policy(directory)
        episodes = Oracle(suite).sample(table_policy, task_ids, rollouts, settings.conditions.seed)
        return replace(episodes, groups=np.arange(len(episodes)) // _SAMPLED_GROUP_SIZE)
    records = run_directories.read_run(directory, settings, task_ids, field or "credit")
    episodes = _validate_records(records, suite, None, field)
    policy = run_directories.infer_policy(directory, settings, suite, task_ids)
    is_unknown = policy is None and settings.conditions.policy_input != "state"
    return replace(
        episodes, policy=policy, unknown_policy_reason=_UNKNOWN_POLICY_REASON if is_unknown else None
    )


def _validate_records(
    records: Iterable[formats.RawEpisode], suite: Suite, numbers: Numbers | None, field: str | None
) -> Trajectories:
    codes, get_task_index = ActionCodes(suite.world, numbers), functools.cache(suite.candidates.get_index)
    field, requires_credit = field or "credit", bool(field)
    locations, detector = list[str](), StepLayoutDetector()
    task_indexes, encoded_actions, groups, credits = [], [], [], array.array("d")
    for location, task_id, actions, credit, group, layout_fields in records:
        credit = None if is_missing(credit) else credit
        requires_credit |= credit is not None and not locations
        try:
            task_indexes.append(get_task_index(task_id))
            encoded_actions.append(codes.encode(actions))
            if requires_credit:
                credits += _validate_credit(credit, field, len(encoded_actions[-1]))
            elif credit is not None:
                raise InputError(f"it has `{field}`, but the episodes before it have none")
        except (InputError, TypeError) as error:
            raise InputError(f"{location}: {error}") from error
        detector.add_row(layout_fields, task_indexes[-1], len(encoded_actions[-1]), location)
        locations.append(location)
        groups.append(_normalize_group(group))
    detector.check_rows()
    episodes = join_trajectories(suite, task_indexes, encoded_actions, where=locations.__getitem__)
    if any(group is not None for group in groups):
        if None in groups:
            raise InputError(f"{locations[groups.index(None)]}: it has no `group`, but other episodes do")
        ids: dict[str | None, int] = {}
        episodes = replace(episodes, groups=np.array([ids.setdefault(group, len(ids)) for group in groups]))
    return episodes.with_credit(credits) if requires_credit else episodes


def _normalize_group(group: Any) -> str | None:
    if isinstance(group, float | np.floating) and float(group).is_integer():  # a data frame stores 3 as 3.0
        group = int(group)
    return None if is_missing(group) else str(group)


def _validate_credit(credit: Any, field: str, action_count: int) -> array.array:
    if credit is None:
        raise InputError(f"it has no `{field}`")
    try:
        values = array.array("d", credit.tolist() if hasattr(credit, "tolist") else list(credit))
    except (TypeError, OverflowError) as error:
        raise InputError(f"`{field}` must be a list of numbers, got {credit!r:.60} ({error})") from error
    if len(values) != action_count:
        raise InputError(f"`{field}` has {len(values)} numbers for {action_count} actions")
    return values
