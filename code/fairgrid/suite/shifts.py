"""Connects the generator of `doorkey-8x8-shifts` to its base suite, whose split it keeps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fairgrid.errors import InputError
from fairgrid.suite.published import load_doorkey_release
from fairgrid.suite.selection import Candidate, Constraints
from fairgrid.suite.shipped import DEFAULT_SUITE, list_shipped_suites
from fairgrid.suite.store import Suite, collect_validation_scenes
from fairgrid.worlds.base import EnvLike, PairedSource
from fairgrid.worlds.registry import make_shift_source

SHIFT_ENV = "doorkey-8x8-shifts"
# The other shipped suites whose validation scenes a shifted training task can have.
_RELATED_SUITES = "doorkey-8x8-layouts", "doorkey-8x8-varied"


def is_shift_env(env: EnvLike) -> bool:
    """Return whether `env` names the generator of `doorkey-8x8-shifts`."""
    return isinstance(env, str) and env.lower() == SHIFT_ENV


def load_shift_source(env_args: Mapping[str, Any], max_steps: int | None) -> PairedSource:
    """Return the source that shifts `doorkey-8x8`. Raises InputError if an argument is invalid."""
    if (base_suite := load_doorkey_release()) is None:
        raise InputError(f"{SHIFT_ENV} is generated from {DEFAULT_SUITE}, which this installation lacks")
    base_states = {name: split.states for name, split in base_suite.items()}
    return make_shift_source(base_suite.world, base_states, env_args, max_steps)


def make_paired_constraints(
    source: PairedSource, candidates: Sequence[Candidate], excluded_scenes: set[str]
) -> Constraints:
    """Return constraints under which each task is either in the split of its base task or reserved.

    A validation base task is reserved with all its shifts if the seed range or a low `max_steps` leaves it
    without one of them.

    Args:
        source: The source of `candidates`.
        candidates: The generated tasks, sorted by task id.
        excluded_scenes: Scenes to exclude from training, in addition to shipped validation scenes.

    Returns:
        The constraints.

    Raises:
        InputError: Either split would be empty.
    """
    shift_count, seed_count = source.seeds_per_base_task, source.validation_seed_count
    held_out = [task for task in candidates if task.seed < seed_count]
    task_counts = Counter(task.seed // shift_count for task in held_out)
    paired = [task for task in held_out if task_counts[task.seed // shift_count] == shift_count]
    if not paired or len(held_out) == len(candidates):
        raise InputError(
            f"expected both validation tasks (seeds below {seed_count}) and training tasks (other seeds), "
            f"got {len(paired)} and {len(candidates) - len(held_out)}; widen --seeds or increase --max-steps"
        )
    related_suites = (Suite(path) for name, path in list_shipped_suites().items() if name in _RELATED_SUITES)
    unpaired_scenes = {task.scene for task in set(held_out).difference(paired)}
    scenes = excluded_scenes | unpaired_scenes | collect_validation_scenes(related_suites)
    return Constraints([task.task_id for task in paired], sorted(scenes))
