"""The result of `grade_credit`, and its JSON summary."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairgrid.evaluation.stats.clusters import get_cluster_unit
from fairgrid.evaluation.stats.intervals import Estimate
from fairgrid.oracle.trajectories import Labels, Trajectories

FORMAT = 2
YOURS = "yours"
_TARGET_COLUMNS = ("value", "q_value", "advantage")


class PolicyWarning(UserWarning):
    """The episodes are very unlikely under the given policy."""


class Cost(NamedTuple):
    """The rollouts and steps that a method sampled through `Rollouts.branch`."""

    rollouts: int = 0
    steps: int = 0


def sum_costs(costs: Iterable[Cost]) -> Cost:
    """Add costs field by field."""
    return Cost(*map(sum, zip(*costs, strict=True)))


class MethodScores(NamedTuple):
    """The scores of one method against one target. A score is None where the data leave it undefined.

    Attributes:
        aim: The cosine of the expected update with the exact policy gradient. Only for the target "policy".
        noise: The gradient noise scale, in episodes. Only for the target "policy".
        too_few: Why there is no `aim` or `noise`, if more episodes would give them.
        undefined: Why there is no `aim` or `noise`, otherwise.
        sign_agreement: The fraction of steps whose credit has the sign of the exact advantage.
        rank_correlation: Spearman's correlation of the credit with the exact advantage.
        bias: The mean of the credit minus the exact advantage.
        zero_credit: The fraction of steps whose credit is 0.
        control: Whether the method is a control.
        extra_rollouts: The number of rollouts that the method sampled through `branch`.
        extra_steps: The number of steps in those rollouts.
    """

    aim: Estimate | None
    noise: Estimate | None
    too_few: str | None
    undefined: str | None
    sign_agreement: Estimate | None
    rank_correlation: Estimate | None
    bias: Estimate
    zero_credit: float
    control: bool
    extra_rollouts: int
    extra_steps: int


@dataclass(frozen=True)
class Grade:
    """The scores of all methods against one target."""

    labels: Labels
    signed_steps: int  # the number of steps that count towards sign agreement
    constant_agreement: float | None  # the sign agreement of the best constant credit
    methods: dict[str, MethodScores]


@dataclass(frozen=True)
class Grades:
    """The result of `grade_credit`."""

    trajectories: Trajectories
    groups: np.ndarray  # of each episode
    targets: dict[str, Grade]  # "policy" (Aπ) first, where one is known, then "optimal" (A*)
    no_policy_target: str | None  # why there is no Aπ, though the source names a policy
    warning: str | None  # why the episodes may not be that policy's
    coverage: float | None  # the fraction of the squared gradient norm in the states that `aim` uses

    def summary(self) -> dict[str, Any]:
        """Return the data that `fairgrid credit --json` prints.

        Returns:
            A dict in which `["targets"]["policy"]["methods"][NAME]` has the fields of `MethodScores`. An
            estimate is a dict of "mean", "low" and "high". The episodes' own credit is named "yours".
        """
        episodes, sizes = self.trajectories, np.bincount(self.groups)
        return {
            "format": FORMAT,
            "suite": {"name": episodes.suite.name, "digest": episodes.suite.digest},
            "episodes": len(episodes),
            "unfinished_episodes": int((self.targets["optimal"].labels.outcome == 0).sum()),
            "steps": len(episodes.actions),
            "tasks": len(np.unique(episodes.tasks)),
            "groups": {"count": len(sizes), "smallest": int(sizes.min()), "largest": int(sizes.max())},
            "cluster_unit": get_cluster_unit(episodes.suite),
            "no_policy_target": self.no_policy_target,
            "warning": self.warning,
            "coverage": self.coverage,
            "targets": {
                key: {
                    "target": grade.labels.target,
                    "signed_steps": grade.signed_steps,
                    "constant_agreement": grade.constant_agreement,
                    "methods": {name: to_builtins(scores) for name, scores in grade.methods.items()},
                }
                for key, grade in self.targets.items()
            },
        }

    def plot(self) -> str:
        """Return an SVG figure of each method's aim and noise, with their intervals."""
        from fairgrid.credit.plot import render_aim_noise_svg

        return render_aim_noise_svg(self.summary())

    def label_rows(self) -> Iterable[dict[str, Any]]:
        """Yield one row per episode, with the exact values of its steps."""
        for episode, row in enumerate(self.trajectories.rows()):
            steps = slice(*self.trajectories.offsets[episode : episode + 2])
            for key, grade in self.targets.items():
                labels = grade.labels
                row[key] = {name: getattr(labels, name)[steps].tolist() for name in _TARGET_COLUMNS}
                row[key]["target"] = labels.target
            yield row | {"reward": labels.reward[steps].tolist(), "distance": labels.distance[steps].tolist()}


def to_builtins(value: Any) -> Any:
    """Convert named tuples to dicts and NumPy scalars to Python numbers, recursively."""
    if hasattr(value, "_asdict"):
        return {name: to_builtins(item) for name, item in value._asdict().items()}
    return value.item() if isinstance(value, np.generic) else value
