"""Replays episodes under a known policy, and checks that the policy can have generated them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fairgrid.credit.rollouts import ExactRollouts
from fairgrid.errors import InputError
from fairgrid.oracle.gradient import compute_node_gradient
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.labels import EpisodesByTask, Labeller
from fairgrid.oracle.policies import KnownPolicy, require_known
from fairgrid.oracle.probabilities import StationaryProbabilities
from fairgrid.oracle.trajectories import Labels, Trajectories
from fairgrid.worlds.compiled import compile_kernel

_FALSE_POSITIVE_RATE = 1e-6  # of `detect_policy_mismatch`, at most


class GradientNorms(NamedTuple):
    """Squared norms of the exact gradient, summed over the episodes, for one logit per state and action."""

    total: float
    by_state: np.ndarray  # for the states that the episodes visit


class OnPolicyBatch(NamedTuple):
    """Episodes with their policy's exact quantities. Each array has one entry per step."""

    episodes: Trajectories
    policy: KnownPolicy
    labels: Labels
    optimal: Labels
    states: np.ndarray  # consecutive indexes, shared by tasks that have the same state
    probabilities: np.ndarray  # [steps, replies]
    changed: np.ndarray
    closer: np.ndarray
    closer_probability: np.ndarray
    gradient: GradientNorms | None

    def build_rollouts(self, **fields: Any) -> ExactRollouts:
        """Return the episodes as `ExactRollouts`. `fields` must have `groups`, and override the defaults."""
        return ExactRollouts(
            **{"rewards": self.labels.reward, "states": self.states, **fields},
            offsets=self.episodes.offsets,
            actions=self.episodes.actions,
            probabilities=self.probabilities,
            exact_values=self.labels.value,
            advantages=self.labels.advantage,
            optimal_advantages=self.optimal.advantage,
            changed=self.changed,
            closer=self.closer,
        )


@compile_kernel
def _record_steps(
    successor: np.ndarray,
    distance: np.ndarray,
    steps: np.ndarray,
    nodes: np.ndarray,
    node_probabilities: np.ndarray,
    actions: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    probabilities, changed, closer, closer_probability = out
    for row in range(len(steps)):
        step, node, total = steps[row], nodes[row], 0.0
        for reply in range(node_probabilities.shape[1]):
            probabilities[step, reply] = node_probabilities[row, reply]
            total += node_probabilities[row, reply] * (0 <= distance[successor[node, reply]] < distance[node])
        child = successor[node, actions[step]]
        changed[step], closer[step] = child != node, 0 <= distance[child] < distance[node]
        closer_probability[step] = total


def replay_on_policy(
    by_task: EpisodesByTask,
    lookups: Iterable[GraphLookup],
    policy: KnownPolicy,
    gamma: float,
    with_gradient: bool = True,
) -> OnPolicyBatch:
    """Label the episodes on their tasks' graphs, or raise InputError if an action has probability 0."""
    episodes = by_task.episodes
    labeller, optimal_labeller = Labeller(by_task, gamma, policy), Labeller(by_task, gamma, None)
    count, reply_count = len(episodes.actions), len(episodes.suite.world.actions) + 1
    out = np.zeros((count, reply_count)), np.empty(count, bool), np.empty(count, bool), np.empty(count)
    states, state_count, squared_norm, state_norms = np.empty(count, np.int64), 0, 0.0, []
    for lookup in lookups:
        labeller.add(lookup)
        optimal_labeller.add(lookup)
        mdp, steps = lookup.mdp, labeller.get_labelled_steps(lookup)
        get_probabilities, graph = mdp.get_probabilities(policy), (mdp.graph.successor, mdp.distance)
        ends = [len(steps)]  # of the steps that share a step count, which a stationary policy ignores
        if not isinstance(get_probabilities, StationaryProbabilities):
            times = labeller.arrays.step_count[steps].astype(
                np.min_scalar_type(mdp.horizon)
            )  # for radix sort
            steps, ends = steps[times.argsort(kind="stable")], np.bincount(times).cumsum().tolist()
        nodes = labeller.arrays.node[steps].astype(np.int64)
        for time, rows in enumerate(map(slice, [0, *ends], ends)):
            probabilities = get_probabilities(nodes[rows], time)
            _record_steps(*graph, steps[rows], nodes[rows], probabilities, episodes.actions, out)
        visited = np.bincount(nodes, minlength=mdp.nodes) > 0
        states[steps] = (state_count + visited.cumsum() - 1)[nodes]
        state_count += int(visited.sum())
        if with_gradient:
            gradient, _ = compute_node_gradient(lookup, by_task.counts[lookup.positions], policy, gamma, 1.0)
            squares = np.einsum("ij,ij->i", gradient, gradient)
            squared_norm += squares.sum()
            state_norms.append(squares[visited])
    labels = labeller.get_labels()
    _validate_support(episodes, out[0], policy)
    require_known(labels.advantage, policy)
    norms = GradientNorms(squared_norm, np.concatenate(state_norms)) if with_gradient else None
    return OnPolicyBatch(episodes, policy, labels, optimal_labeller.get_labels(), states, *out, norms)


def _get_reply_names(episodes: Trajectories) -> tuple[str, ...]:
    return *episodes.suite.world.actions, "an invalid reply"


def _validate_support(episodes: Trajectories, probabilities: np.ndarray, policy: KnownPolicy) -> None:
    if len(steps := np.flatnonzero(np.take_along_axis(probabilities, episodes.actions[:, None], 1) == 0)):
        episode, action_number = episodes.locate_step(steps[0])
        name = _get_reply_names(episodes)[episodes.actions[steps[0]]]
        raise InputError(
            f"{episodes.where(episode)}: action {action_number} is {name}, which the policy {policy} never "
            f"plays in that state, so it cannot have played these episodes ({len(steps):,} such steps in all)"
        )


def detect_policy_mismatch(batch: OnPolicyBatch) -> str | None:
    """Return a warning if a count of events deviates from its expectation by more than Bernstein's bound."""
    probabilities, actions, names = (
        batch.probabilities,
        batch.episodes.actions,
        _get_reply_names(batch.episodes),
    )
    counts, means = np.bincount(actions, minlength=len(names)), np.einsum("ij->j", probabilities)
    variances = means - np.einsum("ij,ij->j", probabilities, probabilities)
    tests = list(zip((f"are {name}" for name in names), counts, means, variances, strict=True))
    modes = probabilities.argmax(axis=1)
    for event, occurred, probability in (
        ("reduce the distance to a success", batch.closer, batch.closer_probability),
        (
            "are the policy's most probable",
            actions == modes,
            np.take_along_axis(probabilities, modes[:, None], 1),
        ),
    ):
        tests.append((event, occurred.sum(), probability.sum(), (probability * (1 - probability)).sum()))

    def compute_exponent(test: tuple[str, Any, Any, Any]) -> float:
        _, actual, expected, variance = test
        deviation = abs(actual - expected)
        return deviation**2 / (2 * (max(variance, 0) + deviation / 3)) if deviation else 0.0

    event, actual, expected, _ = worst_test = max(tests, key=compute_exponent)
    if compute_exponent(worst_test) < math.log(2 * len(tests) / _FALSE_POSITIVE_RATE):
        return None
    return (
        f"the episodes do not look like those of the policy {batch.policy}: {actual:,} of their actions "
        f"{event}, expected about {expected:,.0f}. Pass the policy that generated them, and omit no episodes"
    )
