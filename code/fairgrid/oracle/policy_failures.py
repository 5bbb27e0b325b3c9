"""Failure analysis of a stochastic policy of the state, as expectations over its episodes.

Dynamic programming gives the regret, the milestones, the mean decisive step and each task's probabilities of
an irreversible loss and of a timeout. The cause of a timeout depends on the set of states that the episode
visited, which is not Markov. Those two probabilities are therefore divided among episodes that are sampled
conditionally on each type of loss.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from fairgrid.oracle import causes
from fairgrid.oracle.causes import Loss, Transitions
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.kernels import NO_WIN
from fairgrid.oracle.mdp import TabularMdp, look_up_values
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.state_keys import SnapshotReader, state_key
from fairgrid.oracle.stepper import Stepper
from fairgrid.worlds.base import SUCCESS
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.poses import PoseSplitter

# By `state_key`, the probability of each action and of an invalid reply, wherever an episode can act.
ProbabilityTable = Mapping[str, Sequence[float]]
_SAMPLED_STEPS = 2**20  # the target for a whole analysis, for each type of loss
_MIN_SAMPLES, _MAX_SAMPLES = 16, 1024  # per task and type of loss


class _NodeReader:
    """Provides the `state_key` and the milestone index of nodes. A terminal node's key is empty."""

    def __init__(self, mdp: TabularMdp) -> None:
        self._mdp, self._keys, self._milestones = mdp, np.full(mdp.nodes, "", object), np.full(mdp.nodes, -1)
        if isinstance(mdp.world, PoseSplitter):  # reading all packed states is faster than decoding a few
            reader, names = (
                SnapshotReader(mdp.world, Stepper(mdp.world, mdp.start)),
                mdp.world.spec.milestones,
            )
            for nodes, snapshot in mdp.iter_packed_layers():
                outcomes = mdp.graph.outcome[nodes]
                self._keys[nodes[outcomes == 0]], features = reader.read_states(snapshot, outcomes)
                indices = features[:, : len(names)] * np.arange(1, len(names) + 1)
                self._milestones[nodes] = indices.max(axis=1, initial=0)

    def read_nodes(self, nodes: np.ndarray) -> tuple[list[str], list[int]]:
        mdp = self._mdp
        for node in nodes[self._milestones[nodes] < 0].tolist():
            state = mdp.get_state(node)
            self._keys[node] = "" if mdp.graph.outcome[node] else state_key(mdp.world, state)
            self._milestones[node] = causes.get_milestone_index(mdp.world, state)
        return self._keys[nodes].tolist(), self._milestones[nodes].tolist()


class _MarkovChain:
    """The part of a graph that `policy` reaches from the lookup's nodes, renumbered in search order."""

    def __init__(self, lookup: GraphLookup, policy: ProbabilityTable) -> None:
        mdp, successor = lookup.mdp, lookup.mdp.graph.successor
        mdp.require_table()
        self.mdp, layers, rows, milestones = mdp, [np.unique(lookup.nodes)], list[Sequence[float]](), []
        indices, no_action, reader = np.full(mdp.nodes, -1), [0.0] * successor.shape[1], _NodeReader(mdp)
        while len(layer := layers[-1]):
            indices[layer] = np.arange(len(rows), len(rows) + len(layer))
            keys, layer_milestones = reader.read_nodes(layer)
            rows += [policy.get(key, no_action) for key in keys]
            milestones += layer_milestones
            children = np.unique(successor[layer][np.array(rows[-len(layer) :]) > 0])
            layers.append(children[indices[children] < 0])
        self.nodes, self.roots = np.concatenate(layers), indices[lookup.nodes]
        self.milestone, self.distance = np.array(milestones), mdp.distance[self.nodes]
        self.is_lost = mdp.graph.outcome[self.nodes] & SUCCESS == 0  # if the episode ends there
        probabilities, own_indices = np.array(rows), np.arange(len(rows))
        self.is_active = probabilities.any(1)
        probabilities[~self.is_active, 0] = 1  # an absorbing state
        self.probabilities = probabilities / probabilities.sum(1, keepdims=True)
        is_taken = self.is_active[:, None] & (probabilities > 0)
        self.successor = np.where(is_taken, indices[successor[self.nodes]], own_indices[:, None])
        edges = own_indices.repeat(successor.shape[1]), self.successor.ravel()
        self.matrix = sparse.csr_array((self.probabilities.ravel(), edges), (len(rows), len(rows)))


@compile_kernel
def _advance_visits(
    chain: tuple[np.ndarray, ...],
    advantages: np.ndarray,
    visits: np.ndarray,
    next_visits: np.ndarray,
    regret: np.ndarray,
) -> None:
    """Advance `visits` [state, furthest milestone] by a step, and add that step's expected regret."""
    successor, probabilities, milestones, is_active = chain
    action_count = successor.shape[1] - 1
    for state in range(len(visits)):
        best, optimal_count = -np.inf, 0
        for action in range(action_count):
            best = max(best, advantages[state, action])
        for action in range(action_count):
            optimal_count += advantages[state, action] == best
        for milestone in range(visits.shape[1]):
            for reply in range(action_count + 1 if visits[state, milestone] else 0):
                child, flow = successor[state, reply], visits[state, milestone] * probabilities[state, reply]
                next_visits[child, max(milestone, milestones[child])] += flow
                if is_active[state] and flow and advantages[state, reply]:
                    share = -flow * advantages[state, reply] / optimal_count
                    for action in range(action_count):
                        regret[milestone, action, reply] += share * (advantages[state, action] == best)


class PolicyAnalysis:
    """The expected losses and regret of `policy`, summed over one episode of each task.

    Args:
        oracle: The suite's oracle.
        tasks: Indices into the suite's candidates.
        policy: The probabilities of the states in which an episode can act.

    Attributes:
        losses: For each task, one per cause and milestone. `Loss.episode` indexes `tasks`.
        regret: The total regret, in the layout of `causes.make_regret_table`.
        losses_by_milestone: The number of losses by their furthest milestone index.
        decisive_step_total: The sum of the decisive steps of all losses.

    Raises:
        LimitError: A task's state graph exceeds its size limit.
    """

    def __init__(self, oracle: Oracle, tasks: Sequence[int], policy: ProbabilityTable) -> None:
        self.losses: list[Loss] = []
        self.regret = causes.make_regret_table(oracle.world)
        self.losses_by_milestone, self.decisive_step_total = np.zeros(len(self.regret)), 0.0
        self._rng = np.random.default_rng(0)
        for lookup in oracle.iter_task_graphs(tasks):
            chain = _MarkovChain(lookup, policy)
            self._propagate_visits(chain)
            sample_count = _SAMPLED_STEPS // (len(tasks) * lookup.mdp.horizon)
            sample_count = min(max(sample_count, _MIN_SAMPLES), _MAX_SAMPLES)
            is_dead_end = chain.distance == NO_WIN
            for is_final in is_dead_end, chain.is_lost & ~is_dead_end:
                self._sample_losses(chain, lookup.positions, is_final, sample_count)
        self.losses.sort(key=lambda loss: loss[:3])

    def _propagate_visits(self, chain: _MarkovChain) -> None:
        """Propagate the distribution over (state, furthest milestone), and accumulate the exact totals."""
        mdp, state_count, reply_count = chain.mdp, *chain.successor.shape
        values, arrays = (
            mdp.get_values(1.0),
            (chain.successor, chain.probabilities, chain.milestone, chain.is_active),
        )
        visits = np.zeros((state_count, len(self.regret)))
        np.add.at(visits, (chain.roots, chain.milestone[chain.roots]), 1)
        winnable_count = visits[causes.is_winnable(chain.distance, mdp.horizon)].sum()
        for step in range(mdp.horizon):
            advantages = look_up_values(values, chain.nodes, np.full(state_count, step), reply_count)[2]
            visits, previous_visits = np.zeros(visits.shape), visits
            _advance_visits(arrays, advantages, previous_visits, visits, self.regret)
            previous_count = winnable_count
            winnable_count = visits.compress(
                causes.is_winnable(chain.distance, mdp.horizon - step - 1), 0
            ).sum()
            self.decisive_step_total += (step + 1) * float(previous_count - winnable_count)
        self.losses_by_milestone += visits[chain.is_lost].sum(0)

    def _sample_losses(
        self, chain: _MarkovChain, tasks: np.ndarray, is_final: np.ndarray, sample_count: int
    ) -> None:
        """Add the losses whose last state is in the mask `is_final`, by Doob's h-transform of the chain."""
        horizon, likelihoods = chain.mdp.horizon, [is_final.astype(float)]  # by the remaining steps
        for _ in range(horizon):
            likelihoods.append(chain.matrix @ likelihoods[-1])
        probabilities = likelihoods[-1][chain.roots]
        if not len(rows := (probabilities > 0).nonzero()[0].repeat(sample_count)):
            return
        path, actions = [chain.roots[rows]], []
        for likelihood in reversed(likelihoods[:-1]):
            children = chain.successor[path[-1]]
            cdfs = (chain.probabilities[path[-1]] * likelihood[children]).cumsum(1)
            actions.append((cdfs / cdfs[:, -1:] > self._rng.random((len(rows), 1))).argmax(1))
            path.append(children[np.arange(len(rows)), actions[-1]])
        nodes, is_invalid = np.transpose(path), np.transpose(actions) == chain.successor.shape[1] - 1
        is_played = chain.is_active[nodes[:, :-1]]
        episodes, step_counts = is_played.nonzero()
        steps = Transitions(
            episodes, nodes[:, :-1][is_played], nodes[:, 1:][is_played], is_invalid[is_played], step_counts
        )
        decisive_steps = causes.find_decisive_steps(steps, len(rows), chain.distance, horizon)
        keys = rows, causes.classify_episodes(steps, len(rows), chain.distance), chain.milestone[nodes].max(1)
        groups, inverse, counts = np.unique(
            np.transpose(keys), axis=0, return_inverse=True, return_counts=True
        )
        mean_steps = np.bincount(inverse.ravel(), decisive_steps) / counts
        for (row, cause, milestone), count, step in zip(
            groups.tolist(), counts.tolist(), mean_steps.tolist(), strict=True
        ):
            probability = probabilities.item(row) * count / sample_count
            self.losses.append(Loss(tasks.item(row), cause, milestone, step or None, probability))
