"""The table env in JAX."""

from typing import Any, Self

from fairgrid.errors import MissingDependencyError
from fairgrid.play.accelerators.table_env import TableEnv, TableEnvSpec
from fairgrid.play.accelerators.tables import Tables
from fairgrid.play.accelerators.transition import EnvState, build_transition

try:
    import jax
    import jax.numpy as jnp
except ImportError as error:
    raise MissingDependencyError('this env needs JAX: run `pip install ".[jax]"` in a clone') from error


def _gather_rows(table: Any, indexes: Any) -> Any:
    return table.at[indexes].get(mode="promise_in_bounds")


@jax.tree_util.register_pytree_node_class
class JaxEnv(TableEnv):
    """A table env of pure functions, for `jit`, `vmap` and `scan`.

    The env is a pytree. Pass it as an argument to a jitted function, so that its tables are not compiled into
    the program as constants.
    """

    _transition = build_transition(jnp.where, _gather_rows)
    _gather: Any = staticmethod(_gather_rows)

    @classmethod
    def from_arrays(cls, tables: Tables, spec: TableEnvSpec) -> Self:
        return cls(jax.tree.map(jnp.asarray, tables), spec)

    def reset(self, key: Any, index: Any = None) -> tuple[EnvState, Any]:
        """Start an episode.

        Args:
            key: A PRNG key, which seeds the task sequence.
            index: An index into `task_ids`, modulo their count, or None for a random task.

        Returns:
            The initial state and its observation.
        """
        stream = jax.lax.bitcast_convert_type(jax.random.bits(key, dtype=jnp.uint32), jnp.int32)
        task = None if index is None else jnp.asarray(index, jnp.int32) % len(self.task_ids)
        state = self._transition.start(self.tables, stream, task)
        return state, self.observe(state)

    def tree_flatten(self) -> tuple[Tables, TableEnvSpec]:
        return self.tables, self._spec

    @classmethod
    def tree_unflatten(cls, spec: TableEnvSpec, tables: Any) -> Self:
        return cls(Tables(*tables), spec)
