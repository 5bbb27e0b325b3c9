"""Tables of action probabilities, and validation of those that a user's policy returns."""

from typing import Any

import numpy as np

from fairgrid.errors import InputError

_SUM_TOLERANCE = 0.02  # a bfloat16 softmax has under three digits


class StationaryProbabilities:
    """Action probabilities that ignore the step count, so that kernels can read `table` [nodes, replies]."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    def __call__(self, nodes: np.ndarray, step: int) -> np.ndarray:
        return self.table.take(nodes, axis=0)


def convert_to_floats(numbers: Any) -> np.ndarray:
    """Convert a list, or any library's array of any precision or device, to float64."""
    is_foreign_array = hasattr(numbers, "tolist") and not isinstance(numbers, np.ndarray)
    return np.asarray(numbers.tolist() if is_foreign_array else numbers, np.float64)


def normalize_probabilities(rows: Any, action_count: int, policy_name: str) -> np.ndarray:
    """Return `rows` as [rows, action_count + 1] summing to 1. The last column is an invalid reply."""
    try:
        array = convert_to_floats(rows)
    except (TypeError, ValueError) as error:
        raise InputError(f"the policy {policy_name} must give an array of numbers: {error}") from error
    if array.ndim != 2 or array.shape[1] not in (action_count, action_count + 1):
        raise InputError(
            f"the policy {policy_name} gave an array of shape {array.shape}; expected a row for each "
            f"state, and a column for each of the {action_count} actions"
        )
    totals = array.sum(axis=1)
    is_valid = (array >= 0).all(axis=1) & (abs(totals - 1) <= _SUM_TOLERANCE)
    if not is_valid.all():
        invalid_row = array[is_valid.argmin()].tolist()
        raise InputError(
            f"the policy {policy_name} gave {invalid_row}; probabilities are at least 0 and sum to 1"
        )
    result = np.zeros((len(array), action_count + 1))
    result[:, : array.shape[1]] = array / totals[:, None]
    return result
