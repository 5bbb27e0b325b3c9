"""The schema of a world's dataset rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from fairgrid.worlds.base import State


@dataclass(frozen=True)
class Columns:
    """The types of a row's state, metadata and features, and the functions that compute them."""

    state_type: type[msgspec.Struct]
    metadata_type: type[msgspec.Struct]
    get_metadata: Callable[[State], dict[str, Any]]  # the world's own keys in a task's metadata
    features_type: type[msgspec.Struct]
    get_features: Callable[[State], dict[str, Any]]  # the decoded columns of a dataset row
    strata: tuple[str, ...] = ()  # the metadata keys that splits are stratified by, with solution length
    # State keys that hold nested lists of bytes -> a fast conversion of that value to an array.
    byte_arrays: Mapping[str, Callable[[State], np.ndarray]] = field(default_factory=dict)
    factors: tuple[str, ...] = ()  # the values of `metadata["factor"]` in a paired world, in display order

    @property
    def is_paired(self) -> bool:
        """Whether each task is a shift of a base task, with `factor` and `base_task_id` in its metadata."""
        return bool(self.factors)
