"""Selects the validation tasks deterministically, without any model."""

import bisect
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import msgspec

from fairgrid.errors import InputError
from fairgrid.suite.manifest import Holdout
from fairgrid.suite.tasks import Assignment, Task, compute_sha256, compute_similarity_id, get_solution_length
from fairgrid.worlds.base import World

DEFAULT_VALIDATION_SIZE = 256
BY_SCENE = "reserved_by_scene"  # a key of the selection file, present only if that rule reserves a task
_LAYOUTS_PER_HOLDOUT = 10


class Candidate(NamedTuple):
    """The fields of a task that selection needs, kept small so that millions fit in memory."""

    task_id: str
    split_group: str
    scene: str
    image_sha256: str
    layout: str
    length: int | None
    strata: tuple[Any, ...]  # the values of the world's `strata` columns
    seed: int


def make_candidate(world: World, task: Task) -> Candidate:
    """Extract the fields that selection needs from `task`."""
    metadata = task.metadata
    return Candidate(
        task.task_id,
        metadata["split_group_id"],
        compute_similarity_id(world, task.initial_state, "scene"),
        metadata["image_sha256"],
        compute_similarity_id(world, task.initial_state, "layout"),
        get_solution_length(metadata),
        tuple(metadata[key] for key in world.columns.strata),
        metadata["seed"],
    )


class Constraints(msgspec.Struct, frozen=True, omit_defaults=True):
    """Constraints from other suites on a split. The selection file records them for reproducibility."""

    eligible_ids: list[str] | None = None  # the tasks to select validation from; None for all
    kept_out_scenes: list[str] = []  # scenes to exclude from training


@dataclass(frozen=True)
class Selection:
    """The split of each candidate, and the record of how it was selected."""

    candidates: Sequence[Candidate]  # sorted by task id
    splits: dict[str, Assignment]  # by task id
    record: dict[str, Any]  # the selection file, without its hashes

    def get_split(self, candidate: Candidate) -> Assignment:
        return self.splits[candidate.task_id]


def get_default_size(candidate_count: int) -> int:
    """Return a tenth of `candidate_count`, clipped to the range from 1 to 256."""
    return max(1, min(DEFAULT_VALIDATION_SIZE, candidate_count // 10))


def compute_quartiles(lengths: Iterable[int]) -> list[int]:
    """Return the three nearest-rank quartiles of `lengths`, or an empty list if there are no lengths."""
    ordered = sorted(lengths)
    return [ordered[-(-len(ordered) * quarter // 4) - 1] for quarter in (1, 2, 3)] if ordered else []


def allocate_quotas(sizes: Sequence[int], total_quota: int) -> list[int]:
    """Divide `total_quota` in proportion to `sizes` by largest remainder. Ties go to the lower index."""
    total = sum(sizes)
    quotas = [size * total_quota // total for size in sizes]
    by_remainder = sorted(range(len(sizes)), key=lambda index: -(sizes[index] * total_quota % total))
    for index in by_remainder[: total_quota - sum(quotas)]:
        quotas[index] += 1
    return quotas


def _group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _hold_out_layouts(
    pool: Sequence[Candidate], size: int, get_family: Callable[..., Any], get_rank: Callable[[str], Any]
) -> set[str]:
    """Select layouts until they contain `size` tasks and are a sufficient fraction of all layouts.

    One layout is taken from each family, then more in proportion to family size. The last layout of a family
    is taken after all others, so that training keeps every family if possible.

    Returns:
        The layout ids.
    """
    layouts = _group_by(pool, lambda candidate: candidate.layout)
    queue = []
    for key, members in _group_by(layouts, lambda layout: get_family(layouts[layout][0])).items():
        for index, layout in enumerate(sorted(members, key=get_rank)):
            queue.append((index == len(members) - 1, index / len(members), key, layout))
    min_count = min(size, len(layouts) // _LAYOUTS_PER_HOLDOUT)
    held_out, task_count = set[str](), 0
    for is_last, fraction, _, layout in sorted(queue):
        is_sufficient = task_count >= size and len(held_out) >= min_count
        if is_sufficient and (is_last or fraction or len(held_out) >= size):
            break
        held_out.add(layout)
        task_count += len(layouts[layout])
    return held_out


def _collect_values(candidates: Iterable[Candidate], field: str) -> set[str]:
    return set(map(operator.attrgetter(field), candidates))


def _find_duplicate_views(candidates: Iterable[Candidate], others: Sequence[Candidate]) -> set[str]:
    """Return the ids of the `candidates` that share a scene or an image with one of `others`."""
    scenes, images = _collect_values(others, "scene"), _collect_values(others, "image_sha256")
    return {task.task_id for task in candidates if task.scene in scenes or task.image_sha256 in images}


def _select_fixed_size(
    world: World,
    candidates: Sequence[Candidate],
    size: int,
    holdout: Holdout,
    constraints: Constraints,
    by_scene: bool,
) -> Selection:
    name = f"{world.kind}-eval-{size}-v1"
    boundaries = compute_quartiles(task.length for task in candidates if task.length is not None)

    def get_rank(identity: str) -> tuple[str, str]:
        return compute_sha256(f"{name}:{identity}".encode()), identity

    def get_stratum(task: Candidate) -> tuple[Any, ...]:
        return bisect.bisect_left(boundaries, task.length or 0), *task.strata

    def get_family(task: Candidate) -> Any:
        return task.strata[0] if task.strata else get_stratum(task)

    pool = candidates
    if constraints.eligible_ids is not None:
        eligible = set(constraints.eligible_ids)
        pool = [task for task in candidates if task.task_id in eligible]
    if size > len(pool):
        raise InputError(_describe_too_few_states(pool, size, holdout))
    held_layouts = set[str]()
    if holdout == "layout":
        held_layouts = _hold_out_layouts(pool, size, get_family, get_rank)
        pool = [task for task in pool if task.layout in held_layouts]
    strata = sorted(_group_by(pool, get_stratum).items())
    quotas = allocate_quotas([len(members) for _, members in strata], size)
    selected = [
        task
        for (_, members), quota in zip(strata, quotas, strict=True)
        for task in sorted(members, key=lambda task: get_rank(task.task_id))[:quota]
    ]

    excluded_scenes, groups = set(constraints.kept_out_scenes), _collect_values(selected, "split_group")
    pool = [
        task
        for task in candidates
        if not (task.split_group in groups or task.layout in held_layouts or task.scene in excluded_scenes)
    ]
    duplicate_ids = _find_duplicate_views(pool, selected) if by_scene else set()
    train = [task for task in pool if task.task_id not in duplicate_ids]
    splits: dict[str, Assignment] = {task.task_id: "reserved" for task in candidates}
    splits.update((task.task_id, "train") for task in train)
    splits.update((task.task_id, "validation") for task in selected)
    sizes = Counter(splits.values())
    record = {
        "selection": name,
        "holdout": holdout,
        "boundaries": boundaries,
        "quotas": [
            dict(zip(("length_bin", *world.columns.strata), key, strict=True))
            | {"candidates": len(members), "quota": quota}
            for (key, members), quota in zip(strata, quotas, strict=True)
        ],
        "selected_ids": sorted(task.task_id for task in selected),
        "held_out_layouts": sorted(held_layouts),
        "counts": {
            "candidates": len(candidates),
            **{split: sizes[split] for split in get_args(Assignment)},
            "validation_groups": len(groups),
        },
        "overlaps": {
            key: len(_collect_values(selected, field) & _collect_values(train, field))
            for key, field in {"task": "task_id", "group": "split_group", "layout": "layout"}.items()
        },
        **msgspec.to_builtins(constraints),
        **({BY_SCENE: len(duplicate_ids)} if duplicate_ids else {}),
    }
    return Selection(candidates, splits, record)


def _validate_paired_size(size: int | None, holdout: Holdout, eligible_count: int) -> int:
    """Return `eligible_count`. Any other selection would separate shifts from their base tasks."""
    if size not in (None, eligible_count) or holdout != "state":
        raise InputError(
            f"a paired suite has a fixed split: expected validation={eligible_count} and holdout='state', "
            f"got validation={size} and holdout={holdout!r}. To play fewer tasks, use `fairgrid eval -n`"
        )
    return eligible_count


def select_split(
    world: World,
    candidates: Sequence[Candidate],
    size: int | None,
    holdout: Holdout,
    constraints: Constraints | None = None,
    *,
    by_scene: bool = True,
) -> Selection:
    """Select the validation tasks, and reserve the tasks that would leak them into training.

    Args:
        world: The world of the candidates.
        candidates: All tasks, sorted by task id.
        size: The number of validation tasks. If None, the default size is halved while it removes more than
            half of the tasks from training, down to 0 in a world with one scene.
        holdout: Whether to hold out states or whole layouts.
        constraints: Constraints from other suites.
        by_scene: Whether to reserve tasks that share a scene or an image with a validation task. fairgrid
            0.1.0 did not.

    Returns:
        The selection.

    Raises:
        InputError: No task would remain for training, or `size` or `holdout` would break a world's pairs.
    """
    constraints = constraints or Constraints()
    if world.columns.is_paired:
        size = _validate_paired_size(size, holdout, len(constraints.eligible_ids or ()))
    can_shrink = size is None and holdout == "state"
    size = get_default_size(len(candidates)) if size is None else size
    excluded_scenes = set(constraints.kept_out_scenes)
    trainable_count = sum(candidate.scene not in excluded_scenes for candidate in candidates)
    if not trainable_count:
        raise InputError("no training task is left: every scene is a validation scene of a keep_out suite")
    while True:
        selection = _select_fixed_size(world, candidates, size, holdout, constraints, by_scene)
        train_count = selection.record["counts"]["train"]
        if can_shrink and (not train_count or (size > 1 and 2 * train_count < trainable_count)):
            size //= 2
        elif train_count:
            return selection
        else:
            raise InputError(_describe_too_few_states(candidates, size, holdout))


def count_leaked_tasks(selection: Selection) -> int:
    """Return the number of validation tasks whose scene or image also occurs in training."""
    candidates_by_split = _group_by(selection.candidates, selection.get_split)
    return len(_find_duplicate_views(candidates_by_split["validation"], candidates_by_split["train"]))


def _describe_too_few_states(candidates: Sequence[Candidate], size: int, holdout: Holdout) -> str:
    unit = "layout" if holdout == "layout" else "scene"
    unit_count = len(_collect_values(candidates, unit))
    if holdout == "layout" and unit_count == 1:
        return "too few distinct states: all have one layout, so none can be held out; use --holdout state"
    return (
        f"too few distinct states: there are {len(candidates):,} to choose from, in {unit_count:,} "
        f"{unit}(s), and holding out {size:,} for validation leaves none for training. Use more seeds, a "
        "generator that varies more, or a smaller --validation (0 for none)"
    )
