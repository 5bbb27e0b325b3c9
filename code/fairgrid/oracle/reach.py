"""Exact policy evaluation for a function of the state, over only the states that it can reach."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import InputError, LimitError
from fairgrid.oracle.numbering import StateIndexer
from fairgrid.oracle.probabilities import normalize_probabilities
from fairgrid.oracle.state_keys import SnapshotReader
from fairgrid.oracle.state_keys import state_key as state_key  # its documented import path
from fairgrid.oracle.stepper import DecodedStates, Stepper, concatenate_snapshots, get_text_fields
from fairgrid.worlds.base import SUCCESS, SimulatorSnapshot, State, World
from fairgrid.worlds.compiled import compile_kernel, run_in_threads
from fairgrid.worlds.solver import require_solver

MAX_STATES = 2**21
_NODES_PER_THREAD = 2**14
PolicyQuery = Callable[[list[str], Sequence[State], SimulatorSnapshot], Any]
_SUCCESS, _REWARD, _STEPS, _INVALID, _FIRST_MILESTONE = range(5)  # statistic columns; metrics come last


class ExactScores(NamedTuple):
    """Expected values, with an entry for each start."""

    success: np.ndarray
    reward: np.ndarray
    steps: np.ndarray
    invalid: np.ndarray  # replies
    milestones: dict[str, np.ndarray]  # the probability of ever reaching each
    metrics: dict[str, np.ndarray]  # of the last state
    wins_by_step: np.ndarray  # [longest budget + 1]: the success rate within each number of steps
    states: int  # the number of states on which the policy was evaluated


def _make_state_limit_error() -> LimitError:
    return LimitError(
        f"the policy reaches more than the limit of {MAX_STATES:,} states; take fewer tasks, "
        "a greedy policy, or sampled episodes"
    )


def check_state_limit(world: World, starts: Sequence[State]) -> None:
    """Raise LimitError in seconds if a full-support policy would exceed `MAX_STATES` after minutes."""
    if not (solver := require_solver(world)).has_only_win_reward:  # a hosted graph fails far sooner
        return
    try:
        nodes = len(solver.build_graph(starts, MAX_STATES).outcome)
    except LimitError as error:
        raise LimitError(
            "the policy tries every action, and these tasks' states pass the limit of a graph; take fewer "
            "tasks, a greedy policy, or sampled episodes"
        ) from error
    if nodes > MAX_STATES:
        raise _make_state_limit_error()


class _Layer(NamedTuple):
    """The nodes first reached at one depth. Their indices are consecutive."""

    snapshot: SimulatorSnapshot
    outcomes: np.ndarray
    origins: np.ndarray  # for each, a start that reaches it


class _ReachableGraph:
    """A breadth-first search along the actions that have non-zero probability."""

    def __init__(self, world: World, starts: list[State], query_policy: PolicyQuery) -> None:
        self._world, self._query_policy, self._stepper = world, query_policy, Stepper(world, starts[0])
        self._win_reward = require_solver(world).compute_win_reward
        self._budgets = np.array([start["max_steps"] for start in starts])
        text_ids: dict[tuple[str, ...], int] = {}
        texts = map(get_text_fields, starts)
        self._text_ids = np.array([text_ids.setdefault(text, len(text_ids)) for text in texts])
        self._indexer, self._reader = StateIndexer(self._stepper), SnapshotReader(world, self._stepper)
        self._index_by_key: dict[str, int] = {}  # into `_probabilities`
        self._probabilities = np.zeros((0, len(world.actions) + 1))
        self.layer_ends: list[int] = []  # by depth, the number of nodes that are at most that deep
        self.metrics = list(world.scorer.get_metrics(starts[0]))
        self.nodes: list[tuple[np.ndarray, ...]] = []  # outcome, budget, and milestones then metrics
        # Parent, child, probability, reward without the success reward, and whether the reply is invalid.
        self.edges: list[tuple[np.ndarray, ...]] = []

        outcomes = np.array([world.get_outcome(start | {"step_count": 0}) for start in starts], np.uint8)
        layer = _Layer(self._stepper.pack(starts), outcomes, np.arange(len(starts)))
        self.roots, layer = self._index_layer(layer)
        first = depth = 0
        while new_layers := [
            new for rows in self._stepper.iter_batches(np.arange(len(layer.snapshot)))
            for new in self._expand_layer(layer, rows, first, depth)
        ]:  # fmt: skip
            first, depth = first + len(layer.snapshot), depth + 1
            self.layer_ends.append(first)
            snapshot, *others = zip(*new_layers, strict=True)
            layer = _Layer(concatenate_snapshots(snapshot), *map(np.concatenate, others))
        self.state_count = len(self._index_by_key)

    def _index_layer(self, layer: _Layer) -> tuple[np.ndarray, _Layer]:
        """Return the node of each state in `layer`, and the layer of those that are new."""
        indexer, known_count = self._indexer, len(self._indexer)
        nodes = indexer.get_indices(layer.snapshot, insert=True, group_ids=self._text_ids[layer.origins])
        if len(indexer) > MAX_STATES:
            raise _make_state_limit_error()
        distinct, rows = np.unique(nodes, return_index=True)
        new = rows[distinct >= known_count]
        return nodes, _Layer(layer.snapshot[new], layer.outcomes[new], layer.origins[new])

    def _expand_layer(self, layer: _Layer, rows: np.ndarray, first: int, depth: int) -> list[_Layer]:
        batch = slice(rows[0], rows[-1] + 1)  # a view, unlike `layer.snapshot[rows]`
        columns = tuple(column[batch] for column in layer.snapshot.columns)
        keys, features = self._reader.read_states(
            replace(layer.snapshot, columns=columns), layer.outcomes[rows]
        )
        budgets = self._budgets[layer.origins]
        self.nodes.append((layer.outcomes[rows], budgets[rows], features))
        (active,) = (layer.outcomes[rows] == 0).nonzero()
        probabilities = self._get_probabilities(keys, layer.snapshot, rows[active])
        state_indices, actions = probabilities.nonzero()
        new_layers = []
        for edges in self._stepper.iter_batches(np.arange(len(state_indices))):
            parents, taken = rows[active[state_indices[edges]]], actions[edges]
            snapshot, rewards, outcomes = self._stepper.step(layer.snapshot[parents], taken)
            children, new = self._index_layer(_Layer(snapshot, outcomes, layer.origins[parents]))
            rewards = rewards - (outcomes & SUCCESS != 0) * self._win_reward(depth + 1, budgets[parents])
            invalid = taken == len(self._world.actions)
            weights = probabilities[state_indices[edges], taken]
            self.edges.append((first + parents, children, weights, rewards, invalid))
            new_layers.append(new)
        return new_layers

    def _get_probabilities(
        self, keys: list[str], snapshot: SimulatorSnapshot, rows: np.ndarray
    ) -> np.ndarray:
        """Return the policy's probabilities for `snapshot[rows]`, whose state keys are `keys`."""
        index_by_key, first = self._index_by_key, len(self._index_by_key)
        if new := {key: row for key, row in zip(keys, rows.tolist(), strict=True) if key not in index_by_key}:
            packed = self._stepper.reset_step_counts(snapshot[np.array(list(new.values()))])
            outputs = self._query_policy(list(new), DecodedStates(self._stepper, packed), packed)
            probabilities = normalize_probabilities(outputs, len(self._world.actions), "that is being scored")
            if len(probabilities) != len(new):
                raise InputError(f"the policy gave {len(probabilities):,} answers for {len(new):,} states")
            if (stop := first + len(new)) > len(self._probabilities):
                self._probabilities = np.resize(self._probabilities, (2 * stop, probabilities.shape[1]))
            self._probabilities[first:stop] = probabilities
            index_by_key.update(zip(new, range(first, stop), strict=True))
        return self._probabilities.take(list(map(index_by_key.__getitem__, keys)), axis=0)


class _Edges(NamedTuple):
    """The edges that have non-zero probability, sorted by parent. Terminal nodes have none."""

    offsets: np.ndarray  # [nodes + 1]
    children: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray  # without the success reward
    invalid: np.ndarray
    won: np.ndarray


@compile_kernel
def _apply_backup(
    start: int,
    stop: int,
    edges: _Edges,
    budget_indices: np.ndarray,
    win_rewards: np.ndarray,
    is_reached: np.ndarray,
    next_stats: np.ndarray,
    stats: np.ndarray,
) -> None:
    """Compute the `stats` of the non-terminal nodes in a range. `win_rewards` is per distinct budget."""
    for node in range(np.uint64(start), np.uint64(stop)):
        first, last = np.uint64(edges.offsets[node]), np.uint64(edges.offsets[node + np.uint64(1)])
        if first == last:
            continue
        success = reward = steps = invalid = 0.0
        win_reward = win_rewards[budget_indices[node]]
        for edge in range(first, last):
            child, probability = edges.children[edge], edges.probabilities[edge]
            success += probability * next_stats[child, _SUCCESS]
            reward += probability * next_stats[child, _REWARD]
            reward += probability * (edges.rewards[edge] + edges.won[edge] * win_reward)
            steps = steps + probability * next_stats[child, _STEPS] + probability
            invalid += probability * next_stats[child, _INVALID]
            invalid += probability * edges.invalid[edge]
        stats[node, _SUCCESS], stats[node, _REWARD] = success, reward
        stats[node, _STEPS], stats[node, _INVALID] = steps, invalid
        for column in range(np.uint64(_FIRST_MILESTONE), np.uint64(stats.shape[1])):
            total = 0.0
            for edge in range(first, last):
                total += edges.probabilities[edge] * next_stats[edges.children[edge], column]
            stats[node, column] = 1 if is_reached[node, column] else total


def compute_exact_scores(world: World, starts: Sequence[State], query_policy: PolicyQuery) -> ExactScores:
    """Compute a policy's expected scores by dynamic programming.

    Args:
        world: A world with a solver.
        starts: One or more start states.
        query_policy: Called with (state keys, states, packed states), once for each reachable state, with a
            step count of 0. It returns a probability per action, and optionally one for an invalid reply. It
            must not modify the states.

    Returns:
        The expectations for each start.

    Raises:
        LimitError: The policy reaches more than `MAX_STATES` states.
    """
    starts = list(starts)
    graph = _ReachableGraph(world, starts, query_policy)
    outcomes, budgets, features = map(np.concatenate, zip(*graph.nodes, strict=True))
    won = outcomes & SUCCESS != 0
    # The statistics when no action remains.
    final_stats = np.column_stack([won, np.zeros((len(won), _FIRST_MILESTONE - 1)), features])
    milestones = slice(_FIRST_MILESTONE, _FIRST_MILESTONE + len(world.spec.milestones))
    remaining_steps = np.array([start["max_steps"] - start["step_count"] for start in starts])
    stats, result, wins_by_step = final_stats, final_stats[graph.roots], [won[graph.roots].mean()]
    if graph.edges:
        parents, children, *weights = map(np.concatenate, zip(*graph.edges, strict=True))
        offsets = np.concatenate([[0], np.bincount(parents, minlength=len(won)).cumsum()]).astype(np.uint32)
        edges = _Edges._make([offsets, children.astype(np.uint32), *weights, won[children]])
        is_reached = np.zeros(final_stats.shape, bool)
        is_reached[:, milestones] = final_stats[:, milestones]
        budgets, budget_indices = np.unique(budgets, return_inverse=True)
        next_stats, horizon = stats.copy(), remaining_steps.max()
        for remaining in range(1, horizon + 1):
            win_rewards = require_solver(world).compute_win_reward(budgets - remaining + 1, budgets)
            # No episode reaches a deeper node with this many steps remaining.
            depth = horizon - remaining
            node_count = graph.layer_ends[depth] if depth < len(graph.layer_ends) else len(won)
            next_stats, stats = stats, next_stats
            arrays = budget_indices, np.asarray(win_rewards, np.float64), is_reached, next_stats, stats
            run_in_threads(_apply_backup, node_count, _NODES_PER_THREAD, edges, *arrays)
            result[remaining_steps >= remaining] = stats[graph.roots[remaining_steps >= remaining]]
            wins_by_step.append(result[:, _SUCCESS].mean())
    for probabilities in result[:, _SUCCESS], result[:, milestones]:
        probabilities.clip(max=1, out=probabilities)  # rounding
    return ExactScores(
        success=result[:, _SUCCESS],
        reward=result[:, _REWARD],
        steps=result[:, _STEPS],
        invalid=result[:, _INVALID],
        milestones=dict(zip(world.spec.milestones, result.T[milestones], strict=True)),
        metrics=dict(zip(graph.metrics, result.T[milestones.stop :], strict=True)),
        wins_by_step=np.array(wins_by_step).clip(max=1),
        states=graph.state_count,
    )
