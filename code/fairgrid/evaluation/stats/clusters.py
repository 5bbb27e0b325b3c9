"""Clusters, the independent units of a confidence interval. Tasks in one cluster are correlated."""

from collections.abc import Iterable

import numpy as np

from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task, compute_similarity_id


def get_cluster_unit(suite: Suite) -> str:
    """Return the name of the unit by which `suite` was split."""
    return "layout" if suite.manifest.holdout == "layout" else "split group"


def get_cluster_ids(suite: Suite, tasks: Iterable[Task]) -> np.ndarray:
    """Return each task's cluster id, which is equal in every run: 60 bits of the cluster's hash."""
    if get_cluster_unit(suite) == "layout":
        hashes = [compute_similarity_id(suite.world, task.initial_state, "layout") for task in tasks]
    else:
        hashes = [task.metadata["split_group_id"] for task in tasks]
    return np.array([int(digits[:15], 16) for digits in hashes], np.int64)


def get_cluster_indexes(suite: Suite, tasks: Iterable[Task]) -> np.ndarray:
    """Return each task's cluster, numbered from 0."""
    return np.unique(get_cluster_ids(suite, tasks), return_inverse=True)[1]
