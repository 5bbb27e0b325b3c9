"""Constructors of the table envs, which import JAX or PyTorch only when called."""

from typing import TYPE_CHECKING, Any

from fairgrid.play.accelerators.table_env import build_table_env
from fairgrid.suite.mixture import SuitesLike
from fairgrid.suite.shipped import DEFAULT_SUITE

if TYPE_CHECKING:
    from fairgrid.play.accelerators.jax_env import JaxEnv
    from fairgrid.play.accelerators.torch_env import TorchEnv


def make_jax(
    suite: SuitesLike = DEFAULT_SUITE,
    split: str | None = None,
    observation: str | None = None,
    **options: Any,
) -> "JaxEnv":
    """Create an exact JAX env, whose `reset(key)` and `step(state, action)` are pure functions.

    Args:
        suite: As for `make`.
        split: As for `make`.
        observation: Any array observation of the world. The default for MiniGrid is "view".
        **options: `tasks` (use only the first N tasks of the split), `tile_size` (8 by default),
            `autoreset_mode` (as for `make_vec`), `revision` and `env`.

    Returns:
        A `TableEnv` that steps one episode, for use with `jit`, `vmap` and `scan`.

    Raises:
        InputError: An argument is invalid, or the states cannot be enumerated or exceed the table limits.
        MissingDependencyError: JAX is not installed.
    """
    from fairgrid.play.accelerators.jax_env import JaxEnv

    return JaxEnv.from_arrays(*build_table_env(suite, split, observation, **options))


def make_torch(
    suite: SuitesLike = DEFAULT_SUITE,
    split: str | None = None,
    observation: str | None = None,
    *,
    device: Any = None,
    **options: Any,
) -> "TorchEnv":
    """Create an exact PyTorch env, whose `reset(num_envs)` and `step(state, actions)` work on a batch.

    Args:
        suite: As for `make`.
        split: As for `make`.
        observation: As for `make_jax`.
        device: The device of the tables and of all results.
        **options: As for `make_jax`.

    Returns:
        A `TableEnv` that steps a batch of episodes.

    Raises:
        InputError: An argument is invalid, or the states cannot be enumerated or exceed the table limits.
        MissingDependencyError: PyTorch is not installed.
    """
    from fairgrid.play.accelerators.torch_env import TorchEnv

    return TorchEnv.from_arrays(*build_table_env(suite, split, observation, **options), device)
