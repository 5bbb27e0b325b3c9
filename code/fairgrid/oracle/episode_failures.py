"""Failure analysis of recorded episodes."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle import causes
from fairgrid.oracle.causes import Loss, Transitions
from fairgrid.oracle.graphs import GraphLookup, make_single_lookup
from fairgrid.oracle.labels import EpisodesByTask, Labeller
from fairgrid.oracle.mdp import TabularMdp, look_up_values
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.trajectories import Trajectories
from fairgrid.worlds.base import TERMINATED, start_task
from fairgrid.worlds.replay import iter_steps
from fairgrid.worlds.solver import require_solver


class EpisodeAnalysis:
    """The losses and the regret of `episodes`.

    Args:
        episodes: Episodes whose replay has been checked.
        successes: Whether each episode is a win.
        milestones: The furthest milestone index of each episode.
        oracle: The suite's oracle, or None if its world has no solver.

    Attributes:
        losses: One for each episode that is not a win.
        regret: The total regret, in the layout of `causes.make_regret_table`.
        regret_episode_count: The number of episodes that have exact values, and so count in `regret`.
        unsolved_loss_count: The number of losses that were classified without distances.
    """

    def __init__(
        self, episodes: Trajectories, successes: np.ndarray, milestones: np.ndarray, oracle: Oracle | None
    ) -> None:
        self._episodes, self._successes, self._milestones = episodes, successes, milestones
        self._world, self._by_task = episodes.suite.world, EpisodesByTask(episodes)
        self.losses: list[Loss] = []
        self.regret, self.regret_episode_count = causes.make_regret_table(self._world), 0
        is_pending = np.ones(len(self._by_task.tasks), bool)
        if oracle:
            self._labeller = Labeller(self._by_task, 1.0, None)
            for lookup in self._by_task.iter_with_progress(self._iter_graphs(oracle)):
                self._analyze_graph(lookup)
                is_pending[lookup.positions] = False
        unsolved = self._by_task.get_episodes(is_pending.nonzero()[0])
        unsolved_losses = unsolved[~successes[unsolved]].tolist()
        self.losses += self._iter_unsolved_losses(unsolved_losses)
        self.losses.sort(key=lambda loss: loss.episode)
        self.unsolved_loss_count = len(unsolved_losses)

    def _iter_graphs(self, oracle: Oracle) -> Iterator[GraphLookup]:
        """Yield graphs for the tasks, except those that exceed the limit of a search or a graph."""
        solver, by_task = require_solver(self._world), self._by_task
        is_pending = np.ones(len(by_task.tasks), bool)
        if solver.has_values and solver.always_exact:
            with suppress(LimitError):
                for lookup in oracle.iter_episode_graphs(by_task, None, every_action=True):
                    is_pending[lookup.positions] = False
                    yield lookup
        if solver.has_values and not solver.has_only_win_reward:
            return  # a search would give distances but no values
        search = oracle.get_search_cache()
        for position in is_pending.nonzero()[0].tolist():
            task, paths = (
                oracle.suite.candidates[by_task.tasks[position]],
                by_task.iter_action_sequences(position),
            )
            if task.exact:
                with suppress(LimitError):
                    mdp = search.build_mdp(task.initial_state, paths, every_action=solver.has_values)
                    yield make_single_lookup(mdp, position)

    def _analyze_graph(self, lookup: GraphLookup) -> None:
        mdp, arrays, episodes = (
            lookup.mdp,
            self._labeller.arrays,
            self._by_task.get_episodes(lookup.positions),
        )
        self._labeller.add(lookup)
        indices, lengths = self._labeller.get_labelled_steps(lookup), arrays.length[episodes]
        nodes, actions = arrays.node[indices], self._episodes.actions[indices]
        steps = Transitions(
            np.arange(len(episodes)).repeat(lengths),
            nodes,
            mdp.graph.successor[nodes, actions],
            actions == len(self._world.actions),
            arrays.step_count[indices],
        )
        last_nodes = lookup.nodes.repeat(self._by_task.counts[lookup.positions])
        last_nodes[lengths > 0] = steps.next_node[lengths.cumsum()[lengths > 0] - 1]
        is_unfinished = arrays.outcome[episodes] == 0
        cause = causes.classify_episodes(steps, len(episodes), mdp.distance)
        cause[is_unfinished & causes.is_winnable(mdp.distance[last_nodes], mdp.horizon - lengths)] = (
            causes.UNFINISHED
        )
        decisive_steps = causes.find_decisive_steps(steps, len(episodes), mdp.distance, mdp.horizon)
        for row in (~self._successes[episodes]).nonzero()[0].tolist():
            episode = episodes.item(row)
            milestone = self._milestones.item(episode)
            self.losses.append(Loss(episode, cause.item(row), milestone, decisive_steps.item(row) or None))
        if not require_solver(self._world).has_values:
            return
        self.regret_episode_count += len(episodes)
        regrets = -arrays.advantage[indices]
        rows = regrets.nonzero()[0]
        milestones = self._find_milestones(mdp, steps, rows, self._milestones[episodes])
        self._add_regret(mdp, nodes[rows], steps.step_count[rows], (milestones, actions[rows]), regrets[rows])
        # An unfinished episode gives up the value of its last state, and is paid the lowest return instead.
        nodes, step_counts = last_nodes[is_unfinished], lengths[is_unfinished]
        states = (
            mdp.get_state(node) | {"step_count": step}
            for node, step in zip(nodes.tolist(), step_counts.tolist(), strict=True)
        )
        lowest_returns = np.fromiter(map(self._world.scorer.get_lowest_return, states), float)
        regrets = look_up_values(mdp.get_values(1.0), nodes, step_counts, 0)[0] - lowest_returns
        cells = self._milestones[episodes[is_unfinished]], np.full(len(nodes), -1)
        self._add_regret(mdp, nodes, step_counts, cells, regrets)

    def _find_milestones(
        self, mdp: TabularMdp, steps: Transitions, rows: np.ndarray, final_milestones: np.ndarray
    ) -> np.ndarray:
        """Return the furthest milestone index that the episode had reached before each step in `rows`."""
        # Decoding a state is slow, so stop at an episode's last requested step or final milestone.
        get_index = functools.cache(lambda node: causes.get_milestone_index(self._world, mdp.get_state(node)))
        milestones, nodes = final_milestones[steps.episode], steps.node.tolist()
        first_rows = steps.episode.searchsorted(np.arange(len(final_milestones))).tolist()
        last_rows = dict(zip(steps.episode[rows].tolist(), rows.tolist(), strict=True))
        for episode, last_row in last_rows.items():
            furthest, final = 0, final_milestones.item(episode)
            for row in range(first_rows[episode], last_row + 1) if final else ():
                if (furthest := max(furthest, get_index(nodes[row]))) == final:
                    break
                milestones[row] = furthest
        return milestones[rows]

    def _add_regret(
        self,
        mdp: TabularMdp,
        nodes: np.ndarray,
        step_counts: np.ndarray,
        cells: tuple[np.ndarray, np.ndarray],
        regrets: np.ndarray,
    ) -> None:
        """Add `regrets` at `cells`, the milestone indices and the chosen actions."""
        advantages = look_up_values(mdp.get_values(1.0), nodes, step_counts, len(self._world.actions))[2]
        np.add.at(
            self.regret.transpose(0, 2, 1), cells, causes.get_optimal_shares(advantages) * regrets[:, None]
        )

    def _iter_unsolved_losses(self, episodes: Sequence[int]) -> Iterator[Loss]:
        """Classify lost episodes by their states alone. A step to a new state may be progress or a detour."""
        if not episodes:
            return
        world, source = self._world, self._episodes
        simulator = world.make_simulator(source.suite.candidates.states, 1, world.spec.cheapest_observation)
        for episode in episodes:
            actions = source.actions[source.offsets[episode] : source.offsets[episode + 1]]
            start_task(simulator, source.tasks.item(episode))
            node_indices, path, outcome = dict[bytes, int](), [], 0
            for step in iter_steps(simulator, actions.tolist()):
                path.append(node_indices.setdefault(simulator.get_node_key(0), len(node_indices)))
                outcome = step.outcome
            nodes, distance = np.array(path), np.ones(len(node_indices), np.int32)
            is_invalid, step_counts = actions == len(world.actions), np.arange(len(actions))
            steps = Transitions(np.zeros_like(step_counts), nodes[:-1], nodes[1:], is_invalid, step_counts)
            if outcome & TERMINATED:
                cause = causes.IRREVERSIBLE
            else:
                cause = causes.classify_episodes(steps, 1, distance).item() if outcome else causes.UNFINISHED
            cause = causes.UNKNOWN if cause == causes.DETOUR else cause
            yield Loss(episode, cause, self._milestones.item(episode), None)
