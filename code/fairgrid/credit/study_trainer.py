"""Trains a small policy by policy gradient, on episodes sampled from the tasks' state graphs."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairgrid.credit.grades import Cost, sum_costs
from fairgrid.credit.methods import Method, checked_credit, reinforce
from fairgrid.credit.networks import HIDDEN_SIZE, Critic, PolicyNetwork
from fairgrid.credit.on_policy import OnPolicyBatch, replay_on_policy
from fairgrid.credit.one_hot import MAX_INPUT_ELEMENTS, OneHotMatrix
from fairgrid.credit.rollouts import ExactRollouts
from fairgrid.credit.transitions import TransitionCache
from fairgrid.errors import LimitError, UnsupportedError
from fairgrid.oracle.array_policy import iter_observations
from fairgrid.oracle.branches import sample_branch_returns
from fairgrid.oracle.gradient import compute_node_gradient
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.labels import EpisodesByTask
from fairgrid.oracle.mdp import TabularMdp, look_up_values
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.policies import EpsilonOptimal, KnownPolicy, Probabilities
from fairgrid.oracle.probabilities import StationaryProbabilities
from fairgrid.oracle.sampling import sample_trajectories

LEARNING_RATE = 0.005
MIN_GROUP_COUNT = 4  # per task, in the critic's warm-up batch and in the graded batch
_CLONING_LEARNING_RATE, _MAX_CLONING_STEPS = 0.01, 2000
_INITIAL_RETURN_FRACTION = 0.15  # of the gap between the random and the optimal return, after cloning
_OBSERVATIONS = ("grid", "vector", "view")  # in order of preference


@dataclass(frozen=True, eq=False)
class _NodePolicy(KnownPolicy):
    fixed = True
    table: np.ndarray
    first_rows: dict[TabularMdp, int]

    def bind(self, mdp: TabularMdp) -> Probabilities:
        return StationaryProbabilities(self.table[self.first_rows[mdp] :][: mdp.nodes])

    def __str__(self) -> str:
        return "the study's network"


class StudyBatch(NamedTuple):
    """The episodes of one update."""

    on_policy: OnPolicyBatch
    rollouts: ExactRollouts
    rows: np.ndarray  # of each step's state, among the network's inputs
    features: np.ndarray  # the critic's
    branch_costs: list[Cost]  # grows whenever a method calls `rollouts.branch`


class TrainingRun(NamedTuple):
    """The learning curve and cost of one method with one seed."""

    returns: np.ndarray  # exact, before each update and after the last
    step_count: int  # in the episodes that were trained on
    branch_cost: Cost


def _flatten_to_unit_vector(gradients: list[np.ndarray]) -> np.ndarray:
    flat = np.concatenate([gradient.ravel() for gradient in gradients])
    flat /= abs(flat).max() or 1
    return flat / (np.linalg.norm(flat) or 1)


def _build_graphs(oracle: Oracle, tasks: Sequence[int]) -> list[GraphLookup]:
    """Build the tasks' state graphs. Stop if the hidden activations would exceed `MAX_INPUT_ELEMENTS`."""
    graphs, state_count, max_state_count = [], 0, MAX_INPUT_ELEMENTS // HIDDEN_SIZE
    for lookup in oracle.iter_task_graphs(tasks):
        graphs.append(lookup)
        state_count += len(lookup.mdp.playable_nodes)
        if state_count > max_state_count:
            raise LimitError(
                f"tasks={len(tasks):,} has more than the limit of {max_state_count:,} states; lower tasks"
            )
    return graphs


class StudyTrainer:
    """Tasks and an initial policy, behaviour-cloned from the oracle until it sometimes succeeds."""

    def __init__(self, oracle: Oracle, tasks: Sequence[int], group_size: int, seed: int) -> None:
        self._suite, self._tasks, self._group_size, self._seed = oracle.suite, sorted(tasks), group_size, seed
        self._lookups = _build_graphs(oracle, self._tasks)
        mdps = [lookup.mdp for lookup in self._lookups]
        offsets = np.cumsum([0, *(mdp.nodes for mdp in mdps)]).tolist()
        self._first_rows = dict(zip(mdps, offsets, strict=False))
        self._transitions = TransitionCache(oracle.suite)
        self._task_rows, self._budgets = np.empty((2, len(tasks)), np.int64)
        for mdp, positions, _, _ in self._lookups:
            mdp.require_table()
            self._task_rows[positions], self._budgets[positions] = self._first_rows[mdp], mdp.horizon

        if not (names := [name for name in _OBSERVATIONS if name in oracle.world.observations]):
            raise UnsupportedError(
                f"a study needs one of the observations {_OBSERVATIONS}, got {oracle.world.observations}"
            )
        rows = np.concatenate([self._first_rows[mdp] + mdp.playable_nodes for mdp in mdps])
        observations = [
            batch for mdp in mdps for _, batch in iter_observations(mdp, mdp.playable_nodes, names[0])
        ]
        self._inputs = OneHotMatrix(np.concatenate(observations), rows, offsets[-1])

        self.best_return = self._compute_return(None)
        self._network = PolicyNetwork(
            self._inputs.column_count, len(oracle.actions), np.random.default_rng([seed, 0])
        )
        self._clone_oracle(mdps, rows)
        self._critic = Critic()
        warmup_batch = self._sample_batch(
            *self._forward(self._network), self._critic, MIN_GROUP_COUNT, batch_index=0
        )
        self._critic.learn(warmup_batch.features, reinforce(warmup_batch.rollouts))

    def _compute_return(self, policy: KnownPolicy | None) -> float:
        values = (
            look_up_values(mdp.get_values(1.0, policy), nodes, steps, 0)[0]
            for mdp, _, nodes, steps in self._lookups
        )
        return float(np.concatenate(list(values)).mean())

    def _forward(self, network: PolicyNetwork) -> tuple[np.ndarray, _NodePolicy]:
        hidden, table = network.forward(self._inputs)
        return hidden, _NodePolicy(table, self._first_rows)

    def _clone_oracle(self, mdps: list[TabularMdp], rows: np.ndarray) -> None:
        network, optimal = self._network, EpsilonOptimal(0.0)
        targets = np.concatenate([optimal.bind(mdp)(mdp.playable_nodes, 0) for mdp in mdps])
        random_return = self._compute_return(EpsilonOptimal(1.0))
        target_return = random_return + _INITIAL_RETURN_FRACTION * (self.best_return - random_return)
        for step in range(_MAX_CLONING_STEPS):
            hidden, policy = self._forward(network)
            if step % (1 + step // 20) == 0 and self._compute_return(policy) >= target_return:
                break
            logit_grad = np.zeros(policy.table.shape)
            logit_grad[rows] = targets - policy.table.take(rows, axis=0)
            network.apply_gradients(
                network.backward(self._inputs, hidden, logit_grad), _CLONING_LEARNING_RATE
            )
        network.reset_optimizer()

    def _sample_batch(
        self, hidden: np.ndarray, policy: _NodePolicy, critic: Critic, group_count: int, batch_index: int
    ) -> StudyBatch:
        """Sample `group_count` groups per task, with random draws that `batch_index` determines."""
        rng, count = np.random.default_rng([self._seed, 1, batch_index]), group_count * self._group_size
        seed, budgets = int(rng.integers(2**62)), int(self._budgets.sum())
        by_task = EpisodesByTask(
            sample_trajectories(self._suite, self._tasks, self._lookups, policy, count, seed, budgets)
        )
        on_policy = replay_on_policy(by_task, self._lookups, policy, 1.0, with_gradient=group_count > 1)
        positions = (np.arange(len(by_task.episodes)) // count).repeat(np.diff(by_task.episodes.offsets))
        rows = self._task_rows[positions] + on_policy.labels.situation
        features = critic.features(hidden[rows], 1 - on_policy.labels.step_count / self._budgets[positions])
        branch_costs = []

        def branch(branches: int) -> np.ndarray:
            returns, step_count = sample_branch_returns(by_task, self._lookups, policy, branches, 1.0, rng)
            branch_costs.append(Cost(returns.size, step_count))
            return returns

        rollouts = on_policy.build_rollouts(
            groups=np.arange(len(by_task.episodes)) // self._group_size,
            values=critic.values(features),
            branch=branch,
            **self._transitions.get_rollout_fields(by_task.episodes, on_policy.labels, on_policy.states),
        )
        return StudyBatch(on_policy, rollouts, rows, features, branch_costs)

    def sample_initial_batch(self, group_count: int) -> StudyBatch:
        """Sample `group_count` groups per task from the initial policy, which all methods share."""
        return self._sample_batch(*self._forward(self._network), self._critic, group_count, batch_index=1)

    def _compute_gradients(
        self,
        network: PolicyNetwork,
        hidden: np.ndarray,
        policy: _NodePolicy,
        rows: np.ndarray,
        actions: np.ndarray,
        credit: np.ndarray,
    ) -> list[np.ndarray]:
        """Return the gradient of the sum over steps of credit * log probability."""
        (visited,) = np.bincount(rows).nonzero()
        weights = np.bincount(rows * policy.table.shape[1] + actions, credit, policy.table.size)
        weights = weights.reshape(policy.table.shape)[visited]
        logit_grad = weights - weights.sum(axis=1, keepdims=True) * policy.table[visited]
        return network.backward(self._inputs[visited], hidden[visited], logit_grad)

    def compute_network_cosine(self, batch: StudyBatch, credit: np.ndarray) -> float:
        """Return the mean cosine of an update with the exact gradient of the initial network."""
        # `batch` comes from `sample_initial_batch`, and yields one update per group of each task.
        hidden, policy, exact = self._initial_gradient
        updates = len(batch.rollouts) // self._group_size // len(self._tasks)
        update_indexes, cosines = batch.rollouts.each_step(batch.rollouts.groups % updates), []
        for update in range(updates):
            steps = (
                array[update_indexes == update] for array in (batch.rows, batch.rollouts.actions, credit)
            )
            cosines.append(
                _flatten_to_unit_vector(self._compute_gradients(self._network, hidden, policy, *steps))
                @ exact
            )
        return float(np.mean(cosines))

    @functools.cached_property
    def _initial_gradient(self) -> tuple[np.ndarray, _NodePolicy, np.ndarray]:
        hidden, policy = self._forward(self._network)
        weights = [
            compute_node_gradient(lookup, np.ones(len(lookup.nodes)), policy, 1.0, 1.0)[0]
            for lookup in self._lookups
        ]
        gradients = self._network.backward(self._inputs, hidden, np.concatenate(weights)[:, :-1])
        return hidden, policy, _flatten_to_unit_vector(gradients)

    def train(self, name: str, method: Method, updates: int) -> TrainingRun:
        """Train a copy of the initial policy with `method` for `updates` optimiser steps."""
        network, critic = copy.deepcopy((self._network, self._critic))
        returns, step_count, costs = [], 0, []
        for update in range(updates):
            hidden, policy = self._forward(network)
            returns.append(self._compute_return(policy))
            _, rollouts, rows, features, branch_costs = self._sample_batch(
                hidden, policy, critic, 1, batch_index=2 + update
            )
            credit = checked_credit(name, method, rollouts)
            network.apply_gradients(
                self._compute_gradients(network, hidden, policy, rows, rollouts.actions, credit),
                LEARNING_RATE,
            )
            critic.learn(features, reinforce(rollouts))
            step_count += len(rows)
            costs += branch_costs
        returns.append(self._compute_return(self._forward(network)[1]))
        return TrainingRun(np.array(returns), step_count, sum_costs(costs))
