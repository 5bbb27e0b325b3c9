"""One-hot encoded observations, as a matrix that is never stored densely."""

import copy
from typing import Self

import numpy as np
from scipy import sparse

from fairgrid.errors import LimitError

MAX_INPUT_ELEMENTS = 2**28  # states times features


class OneHotMatrix:
    """The entries of `observations` that vary, one-hot encoded, centered, and scaled to row norms of about 1.

    Most entries of a board have their most frequent value (the mode), so only the others are stored. The
    indicator of an entry's mode is 1 minus the entry's other indicators. Column 0 is always zero.

    Args:
        observations: An array [observations, ...].
        rows: The row of each observation. Other rows encode the mode of every entry.
        row_count: The number of rows.

    Raises:
        LimitError: The observations times the columns exceed `MAX_INPUT_ELEMENTS`.
    """

    __array_ufunc__ = None  # so that `array @ self` calls `__rmatmul__`

    def __init__(self, observations: np.ndarray, rows: np.ndarray, row_count: int) -> None:
        flat = observations.reshape(len(observations), -1)
        mode_columns, stored_rows, stored_columns = [0], [rows[:0]], [rows[:0]]
        for entry in np.ascontiguousarray(flat[:, (flat != flat[0]).any(axis=0)].T):
            values, counts = np.unique(entry, return_counts=True)
            (indices,) = (entry != values[counts.argmax()]).nonzero()
            stored_rows.append(rows[indices])
            stored_columns.append(len(mode_columns) + values.searchsorted(entry[indices]))
            mode_columns += [len(mode_columns) + int(counts.argmax())] * len(values)
        self.column_count = len(mode_columns)
        if (element_count := len(flat) * (self.column_count - 1)) > MAX_INPUT_ELEMENTS:
            raise LimitError(
                f"the network's inputs have {element_count:,} elements, over the limit of "
                f"{MAX_INPUT_ELEMENTS:,}; lower tasks"
            )
        coordinates = np.concatenate(stored_rows), np.concatenate(stored_columns)
        ones = np.ones(len(coordinates[0]), np.float32)
        self._indicators = sparse.csr_array((ones, coordinates), (row_count, self.column_count))
        means = np.bincount(coordinates[1], minlength=self.column_count) / len(flat)
        mode_complements = np.bincount(mode_columns, means)
        scale = np.sqrt(means @ (1 - means) + mode_complements @ (1 - mode_complements)) or 1
        self._means = means.astype(np.float32)
        # Maps the stored indicators to all columns: each adds to its own, and subtracts from its mode's.
        identity = sparse.eye_array(self.column_count, format="csr")
        self._expansion = ((identity - identity[mode_columns]) / scale).astype(np.float32)

    def __getitem__(self, rows: np.ndarray) -> Self:
        subset = copy.copy(self)
        subset._indicators = self._indicators[rows]
        return subset

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        weights = self._expansion @ weights
        product = self._indicators @ weights
        product -= self._means @ weights
        return product

    def __rmatmul__(self, weights: np.ndarray) -> np.ndarray:
        totals = weights @ np.ones(weights.shape[1], weights.dtype)
        return (self._expansion.T @ (self._indicators.T @ weights.T - np.outer(self._means, totals))).T
