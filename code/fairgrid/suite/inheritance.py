"""The split of a derived set. It must not leak into its parent, nor into the parent's other derived sets.

Other rules give every task a new id, so sides are given to units: scenes, or layouts where the parent holds
those out. A unit has its side in the parent. One that the parent lacks gets a side from its hash alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from fairgrid.suite import provenance
from fairgrid.suite.build import collect_validation_scenes
from fairgrid.suite.doorkey import load_doorkey_release
from fairgrid.suite.generate import generate_states
from fairgrid.suite.manifest import Holdout
from fairgrid.suite.selection import (
    Candidate,
    Constraints,
    Selection,
    get_default_validation_size,
    select_split,
)
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import compute_similarity_id, scene_id
from fairgrid.worlds.base import Source, State, World

_MIN_HOLDOUT_FRACTION = Fraction(
    1, 10
)  # of new units to hold out, so that a usual set has 256 tasks to validate on


def _compute_unit_id(world: World, state: State, holdout: Holdout) -> str:
    return compute_similarity_id(world, state, "layout") if holdout == "layout" else scene_id(world, state)


@dataclass(frozen=True)
class ParentSplit:
    holdout: Holdout
    units: set[str]
    trained: set[str]
    validated: dict[int, str]  # the unit of each validation seed

    @classmethod
    def of(cls, parent: Suite) -> "ParentSplit":
        split = cls(parent.manifest.holdout, set(), set(), {})
        for task in parent.candidates:
            split.units.add(unit := _compute_unit_id(parent.world, task.initial_state, split.holdout))
            if task.metadata["split"] == "train":
                split.trained.add(unit)
            elif task.metadata["split"] == "validation":
                split.validated[task.metadata["seed"]] = unit
        return split

    def unit(self, candidate: Candidate) -> str:
        return candidate.layout if self.holdout == "layout" else candidate.scene

    def held_out(self, units: Iterable[str]) -> set[str]:
        """Those of `units` that are never trained on. New ones are so if their hash is low."""
        share = Fraction(len(self.units) - len(self.trained), len(self.units))
        threshold = int(16**64 * max(share, _MIN_HOLDOUT_FRACTION)) if self.validated else 0
        return {
            unit
            for unit in units
            if (unit not in self.trained if unit in self.units else int(unit, 16) < threshold)
        }


def _rebalance_holdout(parent: ParentSplit, units: set[str], derived: Suite, source: Source) -> set[str]:
    """Where all of `units` fall on one side, the new one nearest to the other side moves over.

    States that cannot be won count too, so that sets with different budgets move the same unit.
    """
    record = derived.provenance()
    won_or_repeated = provenance.CANDIDATE, provenance.DUPLICATE
    seeds = [seed for seed, fate in enumerate(record.fates, record.first_seed) if fate not in won_or_repeated]
    units = units | {
        _compute_unit_id(world, state, parent.holdout)
        for world, state in generate_states(source, seeds)
        if state
    }
    held, new = parent.held_out(units), units - parent.units
    if new and held == units:
        return held - {max(new)}
    if new and not held and len(units) > 1 and parent.validated:
        return {min(new)}
    return held


def inherit_split(suite: Suite, derived: Suite, candidates: list[Candidate], source: Source) -> Selection:
    """Split the `candidates` of `derived`, which `source` generated, in keeping with its parent `suite`."""
    parent = ParentSplit.of(suite)
    units = set(map(parent.unit, candidates))
    held = parent.held_out(units)
    if not held or held == units:
        held = _rebalance_holdout(parent, units, derived, source)

    pool = [each for each in candidates if parent.unit(each) in held]
    usual = get_default_validation_size(len(candidates))
    size = min(usual, len(pool))
    # Where the parent's validation seeds still give its tasks, play those: the scores are then paired.
    # If some give other tasks, the ones that stay would lean to whichever kind the arguments left alone.
    same_seeds = [each for each in candidates if each.seed in parent.validated]
    unchanged = all(parent.unit(each) == parent.validated[each.seed] for each in same_seeds)
    if unchanged and (len(same_seeds) == len(parent.validated) or 2 * len(same_seeds) >= usual):
        eligible, size = same_seeds, len(same_seeds)
    else:
        eligible = pool

    kept_out = {each.scene for each in pool}.union(suite.constraints().kept_out_scenes)
    if (doorkey := load_doorkey_release()) is not None:  # other arguments can turn any DoorKey into that one
        new_scenes = {each.scene for each in candidates if parent.unit(each) not in parent.units}
        kept_out |= new_scenes & collect_validation_scenes([doorkey])
    constraints = Constraints([each.task_id for each in eligible], sorted(kept_out))
    return select_split(derived.world, candidates, size, parent.holdout, constraints)
