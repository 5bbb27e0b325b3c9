"""The tasks that a run trains on: the training splits of one or more suites, with weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.oracle.oracle import Oracle
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompter import check_mixable
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.mixture import SuitesLike, get_members, load_suites, parse_weights
from fairgrid.suite.store import Suite


class TaskSource:
    """One suite's training tasks, with a dialogue to play them."""

    def __init__(self, suite: Suite, weight: float, prompting: Prompting) -> None:
        self.suite, self.weight = suite, weight
        self.dialogue = Dialogue(suite, "train", prompting=prompting)
        self.task_ids = list(suite["train"].task_ids)

    @cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.suite)


class TaskMixture:
    """Samples a suite by weight, and then one of its training tasks."""

    def __init__(self, suites: SuitesLike, prompting: Prompting, **loading: Any) -> None:
        loaded = load_suites(suites, **loading)
        members = get_members(loaded)
        if not loaded["train"]:
            raise InputError(f"{loaded.name}: has no training task")
        check_mixable(members, prompting)
        self.sources = [
            TaskSource(member, weight, prompting)
            for member, (_, weight) in zip(members, parse_weights(suites), strict=True)
        ]

    def sample(
        self,
        count: int,
        rng: np.random.Generator,
        task_weights: Mapping[TaskSource, np.ndarray] | None = None,
    ) -> list[tuple[TaskSource, str]]:
        """Return `count` pairs of a source and a task id, sampled with replacement."""
        tasks, weights = [], np.array([source.weight for source in self.sources])
        for index in rng.choice(len(weights), count, p=weights / weights.sum()):
            source = self.sources[index]
            probabilities = task_weights[source] / task_weights[source].sum() if task_weights else None
            tasks.append((source, source.task_ids[rng.choice(len(source.task_ids), p=probabilities)]))
        return tasks

    def describe(self) -> list[dict[str, Any]]:
        """Return the identity and weight of each suite, as JSON data."""
        return [
            {
                "name": source.suite.name,
                "digest": source.suite.digest,
                "world_sha256": source.suite.world.code_sha256,
                "weight": source.weight,
                "tasks": len(source.task_ids),
            }
            for source in self.sources
        ]
