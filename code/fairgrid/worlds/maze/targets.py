"""Upstream's sampling of the next target."""

from collections.abc import Collection

import numpy as np


def restore_rng(seed: int, draws: int) -> np.random.RandomState:
    """Return `RandomState(seed)` advanced by `draws` 32-bit draws."""
    rng = np.random.RandomState(seed)
    rng.randint(2**32, size=draws, dtype=np.uint32)
    return rng


def sample_next_target(
    seed: int, draws: int, landmark_count: int, reached: int, touched: Collection[int]
) -> tuple[int, int]:
    """Return the index of the next target, and the updated count of `draws`."""
    # The rejection sampling of RandomState.randint, one word at a time so that the draws can be counted.
    rng, mask = restore_rng(seed, draws), (1 << (landmark_count - 1).bit_length()) - 1
    while True:
        draws += 1
        index = int(rng.randint(2**32, dtype=np.uint32)) & mask
        # Upstream resets its landmarks in order, so those before `reached` can be sampled again.
        if index < landmark_count and not (index >= reached and index in touched):
            return index, draws
