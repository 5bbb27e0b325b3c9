"""Selecting the tasks of a run, and recording and reloading its suite."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.evaluation.runs.log import SETTINGS_FILE, RunSettings, SuiteSource
from fairgrid.progress import print_notice
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.locations import register_location, resolve_location
from fairgrid.suite.run_lookup import find_run_suite
from fairgrid.suite.shipped import get_shipped_name
from fairgrid.suite.split import Split
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task, compute_sha256
from fairgrid.worlds.base import EnvLike


def resolve_split(suite: Suite, split: str | None) -> str:
    """Return `split` or the suite's default, with a notice if that is the training split."""
    if split is None and suite.scored_split == "train":
        print_notice(f"{suite.name} holds nothing out, so its training tasks are played")
    return split or suite.scored_split


def select_task_ids(split: Split, count: int | None, subset: Collection[str] | None = None) -> list[str]:
    """Return the first `count` ids of `subset` (all by default) in a fixed shuffle that all runs share."""
    if not split:
        raise InputError(f"the {split.name} split of {split.path.parent} is empty; use --split train")
    included_ids = set(split.task_ids if subset is None else subset)
    # The shifts of a base task directly follow it, so that any prefix is paired.
    keys = sorted(
        (compute_sha256(f"fairgrid-eval-v1:{base_id}".encode()), task_id != base_id, task_id)
        for task_id, base_id in zip(split.task_ids, split.base_task_ids, strict=True)
        if task_id in included_ids
    )
    return [task_id for *_, task_id in keys[:count]]


def get_run_task_ids(suite: Suite, settings: RunSettings) -> list[str]:
    """Return the task ids of a run, in the order of play."""
    task_ids = select_task_ids(suite[settings.conditions.split], settings.tasks, settings.task_ids)
    if settings.task_ids is not None and len(task_ids) != settings.tasks:
        raise InputError(
            f"{SETTINGS_FILE}: expected {settings.tasks:,} task_ids in the split, got {len(task_ids):,}"
        )
    return task_ids


def get_run_tasks(suite: Suite, settings: RunSettings) -> list[Task]:
    """Return the tasks of a run, in the order of play."""
    split = suite[settings.conditions.split]
    return [split[split.get_index(task_id)] for task_id in get_run_task_ids(suite, settings)]


def load_suite_with_source(
    suite: SuiteLike, revision: str | None, arguments: Mapping[str, Any], env: EnvLike | None = None
) -> tuple[Suite, SuiteSource]:
    """Load or derive a suite, and return it with its log entry. That omits `env`: a log never runs code."""
    is_name = isinstance(suite, str) and not Path(suite).expanduser().exists()
    loaded = base = load_suite(suite, revision=revision, env=env)
    if arguments:
        from fairgrid.suite.derive import derive_suite

        loaded = derive_suite(base, arguments)
    location = get_suite_location(base, loaded, str(suite) if is_name else None)
    return loaded, SuiteSource(loaded.name, location, revision, {} if loaded is base else dict(arguments))


def get_suite_location(base: Suite, played: Suite, hub_id: str | None = None) -> str:
    """Return the location to log for `base`, which is `played` or its parent."""
    return get_shipped_name(base.directory) or hub_id or register_location(base.directory, played.digest)


def load_run_suite(
    directory: Path, settings: RunSettings, suite: SuiteLike | None = None, env: EnvLike | None = None
) -> Suite:
    """Load the suite of the run in `directory` from its recorded location, or from `suite` if given."""
    source, digest = settings.suite, settings.conditions.suite_digest
    locations = resolve_location(source.location, digest, directory) if suite is None else [source.location]
    cause = InputError(f"{source.location} is not under the working directory or an ancestor of the run")
    for location in locations:
        try:
            match = find_run_suite(location, source.revision, source.arguments, digest, suite)
        except InputError as error:
            cause = error
        else:
            return _match_world_code(load_suite(match, env=env), directory, settings.conditions.world_sha256)
    raise InputError(
        f"{directory}: cannot open its suite: {cause}; if {source.name} (digest {digest[:12]}) is "
        "elsewhere, name it with --suite"
    ) from cause


def _match_world_code(suite: Suite, run_directory: Path, recorded_sha256: str | None) -> Suite:
    """Return `suite` with the run's reward function, or raise if `env` differs from the recorded code."""
    if recorded_sha256 is None:
        return suite.with_legacy_rewards()
    if (actual_sha256 := suite.world.code_sha256) not in (None, recorded_sha256):
        raise InputError(
            f"{run_directory}: env has world_sha256 {actual_sha256:.12}, but the run recorded "
            f"{recorded_sha256:.12}. Pass the version of the class that was evaluated; if it was defined in "
            "a notebook or an unguarded script, open the run from there"
        )
    return suite
