"""The tabular transition function, shared by JAX arrays, PyTorch tensors and Numba scalars."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fairgrid.play.accelerators.tables import Tables
from fairgrid.worlds.base import SUCCESS, TRUNCATED

AUTORESET_MODES = ("next_step", "same_step", "disabled")
_, SAME_STEP, DISABLED = range(len(AUTORESET_MODES))


class EnvState(NamedTuple):
    """The state of one episode, or of a batch if the fields are arrays. Keep or index it to branch."""

    task: Any  # an index into `task_ids`
    node: Any
    step_count: Any
    stream: Any  # the RNG state of the task sequence


class Transition(NamedTuple):
    """The reset and step functions for one array library."""

    start: Callable[[Tables, Any, Any], EnvState]  # (tables, stream, task or None)
    # (tables, action_count, mode, state, action) -> next state, reached state, its outcome, reward
    advance: Callable[[Tables, int, int, EnvState, Any], tuple[EnvState, EnvState, Any, Any]]


def build_transition(where: Any, gather: Any, jit: Callable[[Any], Any] = lambda func: func) -> Transition:
    """Build the functions from a library's `where`, its unchecked `gather` and an optional compiler."""

    @jit
    def hash_bits(bits: Any) -> Any:
        """Hash the low 32 bits, in wrapping arithmetic."""
        for _ in range(2):
            bits = (bits ^ bits >> 16 & 0xFFFF) * 0x45D9F3B
        return (bits ^ bits >> 16 & 0xFFFF) & 0x7FFFFFFF

    @jit
    def apply_alias_table(index: Any, bits: Any, thresholds: Any, aliases: Any) -> Any:
        if thresholds is None or aliases is None:
            return index
        return where(hash_bits(bits) < gather(thresholds, index), index, gather(aliases, index))

    @jit
    def sample_task(tables: Tables, stream: Any) -> Any:
        bits = hash_bits(stream)
        return apply_alias_table(bits % len(tables.starts), bits, tables.thresholds, tables.aliases)

    @jit
    def start(tables: Tables, stream: Any, task: Any) -> EnvState:
        stream = stream + 0x61C88647  # odd, so the period is 2**32 episodes
        index = sample_task(tables, stream) if task is None else task
        return EnvState(index, gather(tables.starts, index), gather(tables.start_step_counts, index), stream)

    @jit
    def get_outcome(tables: Tables, state: EnvState) -> Any:
        outcome = gather(tables.outcomes, state.node)
        return where(state.step_count >= gather(tables.budgets, state.task), outcome | TRUNCATED, outcome)

    @jit
    def select_state(condition: Any, if_true: EnvState, if_false: EnvState) -> EnvState:
        return EnvState(
            where(condition, if_true.task, if_false.task),
            where(condition, if_true.node, if_false.node),
            where(condition, if_true.step_count, if_false.step_count),
            where(condition, if_true.stream, if_false.stream),
        )

    @jit
    def add_edge_reward(reward: Any, rewards: Any, edge: Any) -> Any:
        return reward if rewards is None else reward + gather(rewards, edge)

    @jit
    def advance(
        tables: Tables, action_count: int, mode: int, state: EnvState, action: Any
    ) -> tuple[EnvState, EnvState, Any, Any]:
        ended = get_outcome(tables, state) != 0
        is_valid = (action >= 0) & (action < action_count)
        edge = state.node * (action_count + 1) + where(is_valid, action, action_count)
        successor = EnvState(state.task, gather(tables.successors, edge), state.step_count + 1, state.stream)
        after_end = state if mode == DISABLED else start(tables, state.stream, None)
        reached = select_state(ended, after_end, successor)

        outcome = get_outcome(tables, reached)
        reward_index = gather(tables.success_reward_offsets, reached.task) + reached.step_count
        success_reward = where(outcome & SUCCESS != 0, gather(tables.success_rewards, reward_index), 0.0)
        reward = where(ended, 0.0, add_edge_reward(success_reward, tables.rewards, edge))
        next_state = reached
        if mode == SAME_STEP:
            next_state = select_state(outcome != 0, start(tables, reached.stream, None), reached)
        return next_state, reached, outcome, reward

    return Transition(start, advance)
