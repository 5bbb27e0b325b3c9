"""Classifies lost episodes by cause, and attributes regret to pairs of actions."""

from typing import NamedTuple

import numpy as np

from fairgrid.oracle.kernels import NO_WIN
from fairgrid.worlds.base import State, World

CAUSES = ("irreversible", "invalid_reply", "no_op", "cycle", "detour", "unfinished", "unknown")
IRREVERSIBLE, INVALID_REPLY, NO_OP, CYCLE, DETOUR, UNFINISHED, UNKNOWN = range(len(CAUSES))


class Transitions(NamedTuple):
    """The concatenated steps of some episodes on one state graph, with one entry per step."""

    episode: np.ndarray  # the episode's index, in ascending order
    node: np.ndarray
    next_node: np.ndarray
    is_invalid: np.ndarray
    step_count: np.ndarray  # before the step


class Loss(NamedTuple):
    """A lost episode, or the episodes of a task that a stochastic policy loses in the same way."""

    episode: int  # an index; of the task, for a stochastic policy
    cause: int  # an index into `CAUSES`
    milestone: int  # the furthest reached, as from `get_milestone_index`
    decisive_step: float | None  # 1-based: the action after which no win fits in the budget
    probability: float = 1


def get_milestone_index(world: World, state: State) -> int:
    """Return the 1-based index of the last milestone that holds in `state`, or 0 if none does."""
    return max(
        (world.spec.milestones.index(name) + 1 for name in world.scorer.get_milestones(state)), default=0
    )


def is_winnable(distance: np.ndarray, remaining_steps: np.ndarray | int) -> np.ndarray:
    """Return where a win at `distance` fits in `remaining_steps`."""
    return (distance != NO_WIN) & (distance <= remaining_steps)


def classify_episodes(steps: Transitions, episode_count: int, distance: np.ndarray) -> np.ndarray:
    """Return each episode's index into `CAUSES`, assuming that it is lost. `distance` is per node."""
    # A step is wasted unless it shortens the distance. The most frequent type wins; ties go to the first.
    offsets = steps.episode.astype(np.int64) * len(distance)
    visited, first_visits = np.unique(offsets + steps.node, return_index=True)
    matches = visited.searchsorted(offsets + steps.next_node).clip(max=len(visited) - 1)
    is_visited = visited[matches] == offsets + steps.next_node
    is_revisit = is_visited & (first_visits[matches] <= np.arange(len(matches)))
    before, after = distance[steps.node], distance[steps.next_node]
    conditions = [
        after == NO_WIN,
        after < before,
        steps.is_invalid,
        steps.node == steps.next_node,
        is_revisit,
    ]
    types = np.select(conditions, [IRREVERSIBLE, UNKNOWN, INVALID_REPLY, NO_OP, CYCLE], DETOUR)
    counts = np.bincount(steps.episode * len(CAUSES) + types, minlength=episode_count * len(CAUSES))
    counts = counts.reshape(episode_count, len(CAUSES))[:, : DETOUR + 1]
    return np.select([counts[:, IRREVERSIBLE] > 0, counts.any(1)], [IRREVERSIBLE, counts.argmax(1)], UNKNOWN)


def find_decisive_steps(
    steps: Transitions, episode_count: int, distance: np.ndarray, budget: int
) -> np.ndarray:
    """Return each episode's 1-based step that turned a winnable state into a lost one, or 0 if none did."""
    remaining = budget - steps.step_count
    was_winnable = is_winnable(distance[steps.node], remaining)
    is_decisive = was_winnable & ~is_winnable(distance[steps.next_node], remaining - 1)
    decisive_steps = np.zeros(episode_count, np.int64)
    decisive_steps[steps.episode[is_decisive]] = steps.step_count[is_decisive] + 1
    return decisive_steps


def make_regret_table(world: World) -> np.ndarray:
    """Return zeros of shape [milestone index, optimal action, chosen action].

    The chosen actions are followed by an invalid reply, and by stopping before the episode's end.
    """
    return np.zeros((len(world.spec.milestones) + 1, len(world.actions), len(world.actions) + 2))


def get_optimal_shares(advantages: np.ndarray) -> np.ndarray:
    """Return [rows, actions] weights that divide 1 equally among each row's optimal actions."""
    is_optimal = advantages == advantages.max(1, keepdims=True)
    return is_optimal / is_optimal.sum(1, keepdims=True)
