"""The base class of the table envs, written in operations that JAX and PyTorch share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fairgrid.play.accelerators.tables import DEFAULT_TILE_SIZE, Tables, build_tables
from fairgrid.play.accelerators.transition import AUTORESET_MODES, EnvState, Transition
from fairgrid.play.task_selection import TaskSelector
from fairgrid.suite.mixture import SuitesLike, load_suites
from fairgrid.validation import validate_choice, validate_int
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED


class Step(NamedTuple):
    """The result of `TableEnv.step`."""

    observation: Any
    reward: Any  # float32
    terminated: Any
    truncated: Any
    success: Any
    reached: EnvState  # before autoreset: `env.observe(reached)` is an episode's final observation


@dataclass(frozen=True, eq=False)
class TableEnvSpec:
    """The static attributes of a table env."""

    protocol: str
    action_names: tuple[str, ...]
    task_ids: list[str]
    autoreset_mode: int  # an index into AUTORESET_MODES


def build_table_env(
    suite: SuitesLike,
    split: str | None,
    observation: str | None,
    tasks: int | None = None,
    tile_size: int = DEFAULT_TILE_SIZE,
    autoreset_mode: str = "next_step",
    **load_options: Any,
) -> tuple[Tables, TableEnvSpec]:
    """Validate the arguments of `make_jax` or `make_torch`, and build the tables and the spec."""
    mode = AUTORESET_MODES.index(validate_choice("autoreset_mode", autoreset_mode, AUTORESET_MODES))
    selector = TaskSelector(load_suites(suite, **load_options), split, "random")
    world, task_ids = selector.world, selector.tasks.task_ids
    task_count = len(task_ids) if tasks is None else validate_int("tasks", tasks, len(task_ids) + 1, 1)
    observation = selector.resolve_observation(observation or world.spec.cheapest_observation)
    tables = build_tables(selector, task_count, observation, tile_size)
    protocol = " + ".join(dict.fromkeys(member.world.protocol for member in selector.members))
    return tables, TableEnvSpec(protocol, world.actions, task_ids[:task_count], mode)


class TableEnv(ABC):
    """The stateless env that `make_jax` and `make_torch` return. Each step returns a new state."""

    _transition: ClassVar[Transition]

    def __init__(self, tables: Tables, spec: TableEnvSpec) -> None:
        self.tables, self._spec = tables, spec
        self.protocol, self.action_names, self.task_ids = spec.protocol, spec.action_names, spec.task_ids

    @staticmethod
    @abstractmethod
    def _gather(table: Any, indexes: Any) -> Any:
        """Return `table[indexes]`, for indexes that are known to be in range."""

    def observe(self, state: EnvState) -> Any:
        """Look up the observation of a state.

        Args:
            state: A state from `reset` or `step`, or a batch of them.

        Returns:
            The observation, with the batch dimensions of `state`.
        """
        return self._assemble_tiles(self._gather(self.tables.observations, state.node))

    def _assemble_tiles(self, observation: Any) -> Any:
        if self.tables.tiles is None:
            return observation
        *batch, rows, columns = observation.shape
        tile_size = self.tables.tiles.shape[1]
        tiles = self._gather(self.tables.tiles, observation)
        return tiles.swapaxes(-3, -2).reshape(*batch, rows * tile_size, columns * tile_size, 3)

    def step(self, state: EnvState, action: Any) -> tuple[EnvState, Step]:
        """Apply an action.

        Args:
            state: A state from `reset` or `step`.
            action: An index into `action_names`. Any other integer counts as an invalid reply.

        Returns:
            The next state, and a tuple of `observation`, `reward`, `terminated`, `truncated`, `success` and
            `reached` (the state before any autoreset).
        """
        state, reached, outcome, reward = self._transition.advance(
            self.tables, len(self.action_names), self._spec.autoreset_mode, state, action
        )
        flags = outcome & TERMINATED != 0, outcome & TRUNCATED != 0, outcome & SUCCESS != 0
        return state, Step(self.observe(state), reward, *flags, reached)
