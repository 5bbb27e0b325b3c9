"""A policy defined by a function of a batch of observations, such as a neural network."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairgrid.errors import FairgridError, InputError
from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.policies import KnownPolicy, Probabilities, get_callable_name
from fairgrid.oracle.probabilities import StationaryProbabilities, normalize_probabilities
from fairgrid.oracle.stepper import Stepper
from fairgrid.validation import validate_int

_BATCH_BYTES = 2**26


def iter_observations(
    mdp: TabularMdp, nodes: np.ndarray, observation: str | None, batch_size: int = 1024, **options: Any
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield batches of `nodes`, a subset of `mdp.playable_nodes`, with their observations."""
    world, observation = mdp.world, observation or mdp.world.observations[0]
    if observation not in world.observations:
        raise InputError(
            f"observation must be one of {', '.join(map(repr, world.observations))}, got {observation!r}"
        )
    stepper = Stepper(world, mdp.start, observation, **options)
    observation_size = int(np.prod(stepper.space.shape or ()))
    stepper.width = min(batch_size, max(1, _BATCH_BYTES // observation_size))
    snapshot, rows = mdp.pack()
    for batch in stepper.iter_batches(nodes):
        yield batch, stepper.observe(snapshot[rows[batch]])


@dataclass(frozen=True, eq=False)
class ArrayPolicy(KnownPolicy):
    """A neural network as a known policy, evaluated once per distinct state in each oracle call.

    Nothing is cached between calls, so the network may keep training.

    Args:
        function: Maps a NumPy array [n, ...] of observations (a tuple of strings for "text") to probabilities
            [n, actions] in the order of `Oracle.actions`, as a NumPy, torch or JAX array. An optional extra
            column is the probability of an invalid reply. Rows must sum to 1 within 0.02, and are
            renormalised.
        observation: The observation type, as for `fairgrid.make`. Defaults to the world's first.
        batch_size: The maximum number of observations per call. Large images use smaller batches.
        tile_size: The side of a cell in pixels, for "rgb". Defaults to the suite's.

    Raises:
        InputError: `function` is not callable, or `batch_size` is not a positive integer.
    """

    fixed = False
    function: Callable[[Any], Any]
    observation: str | None = None
    batch_size: int = 1024
    tile_size: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"function must be callable, got {self.function!r:.80}")
        validate_int("batch_size", self.batch_size, start=1)

    def iter_inputs(self, mdp: TabularMdp, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield batches of `nodes` with the observations that `function` receives for them."""
        options = {} if self.tile_size is None else {"tile_size": self.tile_size}
        return iter_observations(mdp, nodes, self.observation, self.batch_size, **options)

    def bind(self, mdp: TabularMdp) -> Probabilities:
        action_count = len(mdp.world.actions)
        table = np.full((mdp.nodes, action_count + 1), np.nan)
        for nodes, observations in self.iter_inputs(mdp, mdp.playable_nodes):
            try:
                output = self.function(observations)
            except FairgridError:
                raise
            except Exception as error:
                raise InputError(f"the policy {self} raised {type(error).__name__}: {error}") from error
            if len(rows := normalize_probabilities(output, action_count, str(self))) != len(nodes):
                raise InputError(f"the policy {self} gave {len(rows):,} rows for {len(nodes):,} observations")
            table[nodes] = rows
        return StationaryProbabilities(table)

    def __str__(self) -> str:
        return get_callable_name(self.function)
