import numpy as np
import pytest

from fairgrid.credit import one_hot
from fairgrid.credit.one_hot import OneHotMatrix
from fairgrid.errors import LimitError


def encode_densely(observations):
    columns = [np.zeros(len(observations))]
    for entry in observations.reshape(len(observations), -1).T:
        if len(values := sorted(set(entry))) > 1:
            columns += [entry == value for value in values]
    matrix = np.transpose(columns)
    matrix -= matrix.mean(axis=0)
    return matrix / (np.sqrt(np.square(matrix).sum(axis=1).mean()) or 1)


@pytest.mark.parametrize("values", [[7], [0, 1, 1, 1, 1, 9], [-0.5, 0.25, 3.0]])
def test_products_equal_those_of_the_dense_encoding(values):
    rng = np.random.default_rng(0)
    observations, rows = rng.choice(values, (30, 4, 3)), rng.permutation(40)[:30]
    observations[:, 1] = values[0]
    matrix, expected = OneHotMatrix(observations, rows, 40), encode_densely(observations)
    right, left = rng.normal(size=(expected.shape[1], 5)), rng.normal(size=(5, 30))
    assert (matrix @ right)[rows] == pytest.approx(expected @ right, abs=1e-5)
    assert left @ matrix[rows] == pytest.approx(left @ expected, abs=1e-5)


def test_oversized_inputs_are_rejected(monkeypatch):
    monkeypatch.setattr(one_hot, "MAX_INPUT_ELEMENTS", 15)
    with pytest.raises(LimitError, match="have 16 elements, over the limit of 15"):
        OneHotMatrix(np.arange(4), np.arange(4), 4)
