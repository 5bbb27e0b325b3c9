"""Stratifies a suite's tasks by each variable that its selection balances, one variable at a time."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task


class Stratum(NamedTuple):
    """One value of the variable `by`. The strata of one suite sort into display order."""

    position: int  # of `by` among the suite's stratification variables
    by: str
    rank: Any
    value: Any


def iter_strata(suite: Suite, tasks: Sequence[Task]) -> Iterator[tuple[Stratum, np.ndarray]]:
    """Yield each non-empty stratum, with a mask over `tasks`."""
    columns = {name: [(task.metadata[name],) * 2 for task in tasks] for name in suite.world.columns.strata}
    if edges := suite.length_boundaries():
        spans = (f"{low + 1}-{high}" for low, high in itertools.pairwise(edges))
        names = [f"up to {edges[0]}", *spans, f"over {edges[-1]}", "not proved"]
        lengths = (task.metadata["shortest_length"] for task in tasks)
        bins = (len(names) - 1 if each is None else bisect.bisect_left(edges, each) for each in lengths)
        by_length = {"shortest_length": [(index, names[index]) for index in bins]}
        columns = columns | by_length if "level" in columns else by_length | columns
    for position, (name, column) in enumerate(columns.items()):
        for level in set(column):
            yield Stratum(position, name, *level), np.array([each == level for each in column])
