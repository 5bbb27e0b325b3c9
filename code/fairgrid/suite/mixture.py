"""Weighted mixtures of suites, for training."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairgrid.errors import InputError, LimitError
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.split import Split
from fairgrid.suite.store import Suite, collect_validation_scenes
from fairgrid.suite.tasks import compute_scene_id, compute_sha256
from fairgrid.validation import validate_float
from fairgrid.worlds.base import State, World, encode_canonical_json

MAX_EPOCH_GROWTH = 100  # the maximum number of rows in an epoch, as a multiple of the number of tasks
_WEIGHT_RANGE = 1e-9, 1e9
# Keys of a MiniGrid world's config that affect neither transitions, rewards nor observations.
_DESCRIPTIVE_GRID_KEYS = ("protocol", "milestones", "doorkey_strata", "shifts")


def get_rules_key(world: World) -> Hashable:
    """Return a key that is equal for worlds that can share a simulator."""
    ignored_keys = _DESCRIPTIVE_GRID_KEYS if world.kind == "minigrid" else ()
    config = {key: value for key, value in world.config.items() if key not in ignored_keys}
    return world.kind, encode_canonical_json(config), world.code_sha256


def require_equal(attribute: str, suites: Sequence[Suite], get_value: Callable[[Suite], Any]) -> None:
    """Raise InputError, naming both suites and `attribute`, if `get_value` differs between two `suites`."""
    first, *others = suites
    for other in others:
        if (actual := get_value(other)) != (expected := get_value(first)):
            raise InputError(
                f"{other.name} cannot be mixed with {first.name}: its {attribute} is {actual}, "
                f"expected {expected}"
            )


class _SplitView(Split):
    """Rows of other splits. `rows` holds a split and an index for each, in the order of their task ids."""

    def __init__(self, name: str, path: Path, rows: Sequence[tuple[Split, int]]) -> None:
        self.name, self.path, self._rows = name, path, rows
        self.lines = [split.lines[index] for split, index in rows]
        self.task_ids = [split.task_ids[index] for split, index in rows]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return super().__getitem__(index)
        split, split_index = self._rows[index]
        return split[split_index]


class MixedSplit(_SplitView):
    """The union of one split of all members. A task that several members contain has one row.

    Attributes:
        members: For each row, the first member that contains it.
        rules_indexes: For each row, its index into `Mixture.rule_groups`.
    """

    def __init__(self, mixture: "Mixture", name: str) -> None:
        locations: dict[str, tuple[Suite, int]] = {}
        for member in mixture.members:
            for index, task_id in enumerate(member[name].task_ids):
                first, _ = locations.setdefault(task_id, (member, index))
                if first is not member and mixture.get_rules_index(first) != mixture.get_rules_index(member):
                    raise InputError(
                        f"{member.name} cannot be mixed with {first.name}: both contain the task "
                        f"{task_id[:12]} with different rules, so its id would be ambiguous"
                    )
        rows = [locations[task_id] for task_id in sorted(locations)]
        super().__init__(name, Path(mixture.name, name), [(member[name], index) for member, index in rows])
        self.members = [member for member, _ in rows]
        self.rules_indexes = np.array(list(map(mixture.get_rules_index, self.members)))
        row_indexes = {task_id: index for index, task_id in enumerate(self.task_ids)}
        self._weighted_rows = [
            (weight, np.array([row_indexes[task_id] for task_id in member[name].task_ids]))
            for member, weight in zip(mixture.members, mixture.weights, strict=True)
            if member[name]
        ]

    def compute_probabilities(self, task_count: int) -> np.ndarray:
        """Return the probabilities of the first `task_count` rows: by member weight, then uniform."""
        probabilities = np.zeros(task_count)
        for weight, rows in self._weighted_rows:
            included_rows = rows[rows < task_count]
            probabilities[included_rows] += weight / max(len(included_rows), 1)
        return probabilities / probabilities.sum()

    @functools.cached_property
    def epoch(self) -> list[int]:
        """The fewest row indexes that cover every row and give each member its weight, shuffled."""
        rows_per_weight = max(len(rows) / weight for weight, rows in self._weighted_rows)
        row_counts = [round(weight * rows_per_weight) for weight, _ in self._weighted_rows]
        if sum(row_counts) > MAX_EPOCH_GROWTH * len(self):
            raise LimitError(
                f"the weights of {self.path.parent} need {sum(row_counts):,} rows to cover its {len(self):,} "
                f"tasks, expected at most {MAX_EPOCH_GROWTH} per task; use less extreme weights"
            )
        pairs = zip(self._weighted_rows, row_counts, strict=True)
        epoch = np.concatenate([np.resize(rows, row_count) for (_, rows), row_count in pairs])
        return np.random.default_rng(0).permutation(epoch).tolist()


class Mixture:
    """Two or more suites with the same actions, indexed by split like a `Suite`.

    Attributes:
        members: The suites. Their training splits omit every scene of any member's validation split.
        weights: The relative probability of sampling each member.
        rule_groups: One member for each distinct `get_rules_key`.
    """

    def __init__(self, suites: Sequence[Suite], weights: Sequence[float]) -> None:
        for index, suite in enumerate(suites):
            if suite in suites[:index]:
                raise InputError(f"the suite {suite.name} is given twice")
        require_equal("action set", suites, lambda suite: suite.world.actions)
        self.name, self.weights = " + ".join(suite.name for suite in suites), list(weights)
        self.members = [_exclude_validation_scenes(suite, tuple(suites)) for suite in suites]
        keys = [get_rules_key(suite.world) for suite in suites]
        distinct_keys = list(dict.fromkeys(keys))
        self.rule_groups = [self.members[keys.index(key)] for key in distinct_keys]
        self._rules_indexes = list(map(distinct_keys.index, keys))
        self._splits: dict[str, MixedSplit] = {}

    @property
    def digest(self) -> str:
        """The hash of the members' digests and weights."""
        return compute_sha256(encode_canonical_json([[suite.digest for suite in self.members], self.weights]))

    def __getitem__(self, split: str) -> MixedSplit:
        if split not in self._splits:
            for member in self.members:
                if split == "train" and not member[split]:
                    raise InputError(f"{member.name}: has no training task that no suite validates on")
            self._splits[split] = MixedSplit(self, split)
        return self._splits[split]

    def get_rules_index(self, member: Suite) -> int:
        """Return the index into `rule_groups` of one of `members`."""
        return self._rules_indexes[[other is member for other in self.members].index(True)]

    def get_member(self, task_id: str) -> Suite:
        """Return the member that contains a task, given its id or a unique prefix."""
        if isinstance(task_id, str) and len(task_id) == 64:
            for split in map(self.__getitem__, ("validation", "train")):
                if indexes := split.find_by_prefix(task_id):
                    return split.members[indexes[0]]
        members = {
            member.candidates.task_ids[index]: member
            for member in reversed(self.members)
            for index in member.candidates.find_by_prefix(str(task_id))
        }
        if len(members) != 1:
            raise InputError(f"task_id must match 1 task of {self.name}, got {task_id!r} ({len(members)})")
        return members.popitem()[1]

    def infer_member(self, state: State) -> Suite:
        """Return a member whose rules accept `state`. Raise InputError unless those rules are unique."""
        members, errors = [], []
        for member in self.rule_groups:
            try:
                member.world.validate_state(state)
                members.append(member)
            except InputError as error:
                errors.append(f"{member.name}: {error}")
        if len(members) > 1:
            raise InputError(f"state is valid in {members[0].name} and {members[1].name}; give task_id too")
        if not members:
            raise InputError("; ".join(errors))
        return members[0]

    def __repr__(self) -> str:
        pairs = zip(self.members, self.weights, strict=True)
        return f"<Mixture {', '.join(f'{member.name}={weight:g}' for member, weight in pairs)}>"


SuitesLike = SuiteLike | Mixture | Sequence[SuiteLike] | Mapping[Any, float]


@functools.lru_cache(32)  # some trainers create an env per episode
def _find_held_out_task_ids(
    suite: Suite, suites: tuple[Suite, ...], task_ids: tuple[str, ...]
) -> frozenset[str]:
    """Return those of the training `task_ids` of `suite` whose scene is in a validation split of `suites`."""
    held_out = collect_validation_scenes(suites)
    pairs = zip(task_ids, suite["train"].states, strict=True)
    return frozenset(task_id for task_id, state in pairs if compute_scene_id(suite.world, state) in held_out)


def _exclude_validation_scenes(suite: Suite, suites: tuple[Suite, ...]) -> Suite:
    """Return a copy of `suite` with a filtered training split, which few-shot examples also come from."""
    split = suite["train"]
    if not (excluded_ids := _find_held_out_task_ids(suite, suites, tuple(split.task_ids))):
        return suite
    rows = [(split, index) for index, task_id in enumerate(split.task_ids) if task_id not in excluded_ids]
    filtered = copy.copy(suite)
    filtered._splits = suite._splits | {"train": _SplitView(split.name, split.path, rows)}
    return filtered


def _parse_member(item: Any) -> tuple[SuiteLike, Any]:
    if not isinstance(item, str) or "=" not in item or Path(item).expanduser().exists():
        return item, 1.0
    name, _, weight = item.rpartition("=")
    try:
        return name, float(weight)
    except ValueError:
        return name, weight


def parse_weights(suites: SuitesLike) -> list[tuple[SuiteLike, float]]:
    """Return each suite with its weight. An item of a list is a suite with weight 1, or "SUITE=WEIGHT"."""
    pairs: list[tuple[Any, Any]]
    if isinstance(suites, Mixture):
        pairs = list(zip(suites.members, suites.weights, strict=True))
    elif isinstance(suites, Suite | str | bytes) or not isinstance(suites, Mapping | Sequence):
        pairs = [(suites, 1.0)]
    else:
        pairs = list(suites.items() if isinstance(suites, Mapping) else map(_parse_member, suites))
    if not pairs:
        raise InputError(f"suite must be one or more suites, got {suites!r}")
    return [
        (suite, validate_float(f"the weight of {getattr(suite, 'name', suite)}", weight, *_WEIGHT_RANGE))
        for suite, weight in pairs
    ]


def load_suites(suites: SuitesLike, **options: Any) -> Suite | Mixture:
    """Open one suite, or several as a mixture.

    Args:
        suites: A suite, a list of suites or "SUITE=WEIGHT" strings, or a dict from suites to weights.
        **options: The keyword arguments of `load_suite`, for every suite.

    Returns:
        The suite itself if there is only one, otherwise a `Mixture`.

    Raises:
        InputError: A suite or weight is invalid, a suite is repeated, or the suites' actions differ.
    """
    if isinstance(suites, Mixture) and not any(options.values()):
        return suites
    names, weights = zip(*parse_weights(suites), strict=True)
    loaded = [load_suite(name, **options) for name in names]
    return loaded[0] if len(loaded) == 1 else Mixture(loaded, weights)


def get_members(suite: Suite | Mixture) -> list[Suite]:
    """Return the members of a mixture, or a list of the one suite."""
    return suite.members if isinstance(suite, Mixture) else [suite]


def get_member(suite: Suite | Mixture, task_id: str) -> Suite:
    """Return the member of a mixture that contains `task_id`, or the one suite."""
    return suite.get_member(task_id) if isinstance(suite, Mixture) else suite


def list_epoch(tasks: Split) -> Sequence[int]:
    """Return the task indexes of a dataset's rows. Only a mixture's training tasks repeat, by weight."""
    if isinstance(tasks, MixedSplit) and tasks.name == "train":
        return tasks.epoch
    return range(len(tasks))
