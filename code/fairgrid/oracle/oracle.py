"""Exact distances and values. They are for grading and teaching, never for a policy's input."""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import InputError
from fairgrid.oracle.branches import sample_branch_returns
from fairgrid.oracle.distance_index import DistanceIndex
from fairgrid.oracle.gradient import PolicyGradient, compute_policy_gradient
from fairgrid.oracle.graph_finder import GraphFinder, QueryExtent, StartStates
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.guides import GraphGuide, Guide, SearchGuide
from fairgrid.oracle.labels import EpisodesByTask, Labeller
from fairgrid.oracle.mdp import look_up_values
from fairgrid.oracle.policies import (
    EpsilonOptimal,
    KnownPolicy,
    PolicyLike,
    require_known,
    resolve_known_policy,
)
from fairgrid.oracle.sampling import sample_trajectories
from fairgrid.oracle.search import SearchCache
from fairgrid.oracle.stepper import Stepper
from fairgrid.oracle.tables import ValueTable, iter_value_tables
from fairgrid.oracle.trajectories import (
    ActionCodes,
    EpisodeLike,
    Labels,
    Numbers,
    Trajectories,
    parse_trajectories,
)
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.snapshot import Snapshot
from fairgrid.validation import validate_float, validate_int
from fairgrid.worlds.base import EnvLike, SimulatorSnapshot, State
from fairgrid.worlds.solver import require_solver


class StateValues(NamedTuple):
    """Values with one row per state. Columns are in the order of `Oracle.actions`."""

    distance: np.ndarray  # -1 where success is unreachable
    value: np.ndarray
    q_values: np.ndarray
    advantages: np.ndarray


class Oracle:
    """Exact distances, values and advantages for any state of a suite's world.

    A value is the discounted return within the remaining step budget, so all values are 0 once an episode has
    ended. Methods give V*, Q* and A* unless a `policy` is passed. Beyond the size limit of a search or a
    state graph they raise LimitError: no result is an estimate.

    Args:
        suite: A suite, or its name, directory or Hub id.
        revision: The commit, branch or tag, if `suite` is a Hub id.
        env: The user's class, for a hosted world.

    Raises:
        UnsupportedError: The suite's world has no solver.
    """

    def __init__(
        self, suite: SuiteLike = DEFAULT_SUITE, *, revision: str | None = None, env: EnvLike | None = None
    ) -> None:
        self.suite = load_suite(suite, revision=revision, env=env)
        self.world, self.actions = self.suite.world, self.suite.world.actions
        require_solver(self.world)
        self._finder = GraphFinder(self.world)
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Oracle, (self.suite,)

    # One state

    def solution(self, state: State) -> list[str] | None:
        """Find the first shortest win in action order, ignoring the budget.

        Args:
            state: A state of the suite's world.

        Returns:
            The action names, or None if success is unreachable.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        self.world.validate_state(state)
        with self._lock:
            search = self._finder.search
            indices = search.get_root(state).solution if search else require_solver(self.world).solve(state)
        return None if indices is None else [self.actions[action] for action in indices]

    def distance(self, state: State) -> int | None:
        """Count the actions of a shortest win, ignoring the budget.

        Args:
            state: A state of the suite's world.

        Returns:
            The number of actions, or None if success is unreachable.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        solution = self.solution(state)
        return None if solution is None else len(solution)

    def value(self, state: State, gamma: float = 1.0, policy: PolicyLike = None) -> float:
        """Compute the state value V.

        Args:
            state: A state of the suite's world. Its `step_count` sets the remaining budget.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Returns:
            The expected discounted return from `state`.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        return self._evaluate_states([state], gamma, policy, action_count=0).value.item()

    def q_values(self, state: State, gamma: float = 1.0, policy: PolicyLike = None) -> dict[str, float]:
        """Compute the action values Q.

        Args:
            state: A state of the suite's world. Its `step_count` sets the remaining budget.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Returns:
            By action name, the action's reward plus the discounted V of the next state.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        return dict(zip(self.actions, self.batch([state], gamma, policy).q_values[0].tolist(), strict=True))

    def advantages(self, state: State, gamma: float = 1.0, policy: PolicyLike = None) -> dict[str, float]:
        """Compute the advantage Q - V of every action.

        Args:
            state: A state of the suite's world. Its `step_count` sets the remaining budget.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Returns:
            The advantages by action name, exactly 0 where Q and V differ only by rounding.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        return dict(zip(self.actions, self.batch([state], gamma, policy).advantages[0].tolist(), strict=True))

    def advantage(
        self, state: State, action: str | int | None, gamma: float = 1.0, policy: PolicyLike = None
    ) -> float:
        """Compute the advantage of one action.

        Args:
            state: A state of the suite's world. Its `step_count` sets the remaining budget.
            action: An action's name or index, or None for an invalid reply.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Returns:
            Q - V.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        reply = ActionCodes(self.world, "index")[action]
        advantages = self._evaluate_states([state], gamma, policy, len(self.actions) + 1).advantages
        return require_known(advantages[0, reply], policy=resolve_known_policy(policy)).item()

    def optimal_actions(self, state: State, gamma: float = 1.0) -> list[str]:
        """List the actions with the highest Q*.

        Args:
            state: A state of the suite's world. Its `step_count` sets the remaining budget.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.

        Returns:
            Action names: all of them if no reward is reachable, and none once the episode has ended.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        if require_solver(self.world).has_only_win_reward and validate_gamma(gamma):
            gamma = 1.0  # the argmax is the same, and a distant win's value cannot underflow to 0
        advantages = self.advantages(state, gamma)
        is_done = self.world.get_outcome(state)
        return [] if is_done else [name for name in self.actions if not advantages[name]]

    def follow(self, state: State) -> Guide:
        """Track one episode, which is much faster than calling `optimal_actions` on each step.

        Args:
            state: A state of the suite's world. Its `step_count` sets the remaining budget.

        Returns:
            A guide. Query it with `optimal_actions()`, and pass each action taken to `step(action)`.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        self.world.validate_state(state)
        return next(self.iter_guides([state]))[1]

    def iter_guides(self, states: Sequence[State]) -> Iterator[tuple[int, Guide]]:
        """Yield the index and the guide of each valid state, in no fixed order. Internal."""
        pending = dict(enumerate(states))
        lookups = self._finder.iter_guide_graphs(self._get_keyed_states(states))
        while pending:
            with self._lock:
                guides: dict[int, Guide]
                if lookup := next(lookups, None):
                    roots = zip(lookup.positions.tolist(), lookup.nodes.tolist(), strict=True)
                    guides = {
                        index: GraphGuide(lookup.mdp, node, pending.pop(index)) for index, node in roots
                    }
                else:
                    assert self._finder.search
                    index, state = pending.popitem()
                    guides = {index: SearchGuide(self.world, self._finder.search, self._lock, state)}
            yield from guides.items()

    # Many states

    def batch(
        self,
        states: Iterable[State] | Snapshot | SimulatorSnapshot,
        gamma: float = 1.0,
        policy: PolicyLike = None,
    ) -> StateValues:
        """Compute the distance, V, Q and advantages of many states.

        Args:
            states: The states, or a vector env's `snapshot()`.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Returns:
            Arrays with one row per state.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        if isinstance(states, Snapshot | SimulatorSnapshot):
            snapshot = states.simulator_snapshot if isinstance(states, Snapshot) else states
            return self._evaluate_snapshot(snapshot, validate_gamma(gamma), resolve_known_policy(policy))
        return self._evaluate_states(list(states), gamma, policy, len(self.actions))

    def _evaluate_snapshot(
        self, snapshot: SimulatorSnapshot, gamma: float, policy: KnownPolicy | None
    ) -> StateValues:
        if snapshot.world_identity != self.world.identity:
            raise InputError(f"the snapshot is of another world than {self.world.protocol}")
        with self._lock:
            if policy is None and len(snapshot) and self._distance_index:
                parts = self._distance_index.iter_values(snapshot, gamma)
                return _assemble_values(len(snapshot), len(self.actions), parts)
            steps = self._stepper.get_step_counts(snapshot) if len(snapshot) else []
            batches = self._stepper.iter_batches(np.arange(len(snapshot)))
            states = (state for batch in batches for state in self._stepper.decode_states(snapshot[batch]))
            timed_states = [state | {"step_count": step} for state, step in zip(states, steps, strict=True)]
            return self._evaluate_states(timed_states, gamma, policy, len(self.actions))

    @functools.cached_property
    def _stepper(self) -> Stepper:
        return Stepper(self.world, self.suite.candidates[0].initial_state)

    @functools.cached_property
    def _distance_index(self) -> DistanceIndex | None:
        if self._finder.search is None or self._stepper.step_count_index is None:
            return None
        return DistanceIndex(self.world, self._finder, self._stepper, self._stepper.step_count_index)

    def _evaluate_states(
        self, states: list[State], gamma: float, policy: PolicyLike, action_count: int
    ) -> StateValues:
        gamma, resolved, count = validate_gamma(gamma), resolve_known_policy(policy), len(states)
        for state in states:
            self.world.validate_state(state)
        starts = self._get_keyed_states(states)
        steps = np.array([state["step_count"] for state in states], np.int64)
        extent = QueryExtent(count * (1 + action_count) if count > 1 else 0, every_action=action_count > 0)

        def iter_parts() -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
            for mdp, rows, nodes, _ in self._finder.iter_graphs(starts, resolved, extent):
                values = look_up_values(mdp.get_values(gamma, resolved), nodes, steps[rows], action_count)
                yield rows, (mdp.distance[nodes], *values)
                if count == 1:
                    self._finder.graphs.register_successors(mdp, nodes.item(), states[0])

        with self._lock:
            result = _assemble_values(count, action_count, iter_parts())
        require_known(result.value, resolved)
        return result

    def tables(
        self, tasks: str | Iterable[str] | None = None, gamma: float = 1.0, policy: PolicyLike = None
    ) -> Iterator[ValueTable]:
        """Compute each task's values for every state and step count.

        Args:
            tasks: A split's name, or task ids. Defaults to all tasks of the suite.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Yields:
            One table per task, in no fixed order.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        gamma, resolved = validate_gamma(gamma), resolve_known_policy(policy)
        indices = self._get_task_indices(tasks)
        lookups = self._finder.iter_full_graphs(self._get_start_states(indices), resolved)
        while True:
            with self._lock:
                if (lookup := next(lookups, None)) is None:
                    return
                tables = list(iter_value_tables(lookup, self.suite.candidates, indices, gamma, resolved))
            yield from tables

    def table(self, task_id: str, gamma: float = 1.0, policy: PolicyLike = None) -> ValueTable:
        """Compute one task's values for every state and step count.

        Args:
            task_id: The task's id.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.

        Returns:
            The task's table.

        Raises:
            InputError: An argument is invalid.
            LimitError: The search or the state graph exceeds its size limit.
        """
        return next(self.tables([task_id], gamma, policy))

    def policy_gradient(
        self,
        policy: PolicyLike,
        tasks: str | Iterable[str] = "train",
        gamma: float = 1.0,
        observation: str | None = None,
    ) -> PolicyGradient:
        """Compute the exact gradient of the mean value of `tasks`.

        Args:
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.
            tasks: A split's name, or task ids.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            observation: The observation type to return. Defaults to an `ArrayPolicy`'s own, else the world's
                first.

        Returns:
            Weights on (observation, action) pairs. Differentiate `(weights *
            log_probabilities(observations)).sum()` to get the gradient for a network's parameters.

        Raises:
            InputError: An argument is invalid.
            LimitError: The state graph or the observations exceed their size limit.
        """
        resolved = resolve_known_policy(policy) or EpsilonOptimal(0.0)
        indices = self._get_task_indices(tasks)
        if not indices:
            raise InputError(f"tasks must contain at least one task id, got {tasks!r}")
        lookups = self.iter_task_graphs(indices)
        return compute_policy_gradient(lookups, len(indices), resolved, validate_gamma(gamma), observation)

    # Trajectories

    def label(
        self,
        task_id: str,
        actions: Iterable[str | int | None],
        gamma: float = 1.0,
        policy: PolicyLike = None,
        every_action: bool = False,
    ) -> Labels:
        """Compute exact values for each step of one episode.

        Args:
            task_id: The task's id.
            actions: Action names or indices, with None for an invalid reply.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.
            every_action: Whether to also compute `q_values` and `advantages` for all actions.

        Returns:
            Arrays with one entry per step.

        Raises:
            InputError: An argument is invalid, or `actions` continues after the episode's end.
            LimitError: The search or the state graph exceeds its size limit.
        """
        return self.label_all([(task_id, actions)], gamma, policy, every_action)

    def label_all(
        self,
        episodes: Trajectories | Iterable[EpisodeLike],
        gamma: float = 1.0,
        policy: PolicyLike = None,
        every_action: bool = False,
        *,
        numbers: Numbers | None = None,
    ) -> Labels:
        """Label many episodes, which is much faster than calling `label` on each.

        Args:
            episodes: `Trajectories`, (task id, actions) pairs, or rows as `grade_credit` accepts them.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.
            every_action: Whether to also compute `q_values` and `advantages` for all actions.
            numbers: Whether a numeric action in a row is an "index" or a "native" id.

        Returns:
            Arrays with one entry per step, concatenated over the episodes.

        Raises:
            InputError: An argument is invalid, or an episode has actions after its end.
            LimitError: The search or the state graph exceeds its size limit.
        """
        by_task, resolved = self._group_by_task(episodes, numbers), resolve_known_policy(policy)
        labeller = Labeller(by_task, validate_gamma(gamma), resolved, every_action)
        with self._lock:
            for lookup in by_task.iter_with_progress(
                self.iter_episode_graphs(by_task, resolved, every_action)
            ):
                labeller.add(lookup)
        labels = labeller.get_labels()
        require_known(labels.advantage, resolved)
        return labels

    def branch_returns(
        self,
        episodes: Trajectories | Iterable[EpisodeLike],
        policy: PolicyLike,
        branches: int,
        gamma: float = 1.0,
        seed: int = 0,
    ) -> tuple[np.ndarray, int]:
        """Sample rollouts from the state before each step of `episodes`, as VinePPO does.

        Args:
            episodes: `Trajectories`, (task id, actions) pairs, or rows as `grade_credit` accepts them.
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.
            branches: The number of rollouts per step.
            gamma: The discount factor, from 0 to 1. The next action's reward is not discounted.
            seed: The random seed.

        Returns:
            The discounted returns [steps, branches], and the total number of simulated steps.

        Raises:
            InputError: An argument is invalid.
            LimitError: The state graph or the number of rollouts exceeds its limit.
        """
        by_task = self._group_by_task(episodes, None)
        resolved = resolve_known_policy(policy) or EpsilonOptimal(0.0)
        rng, lookups = np.random.default_rng(seed), self.iter_task_graphs(by_task.tasks)
        return sample_branch_returns(by_task, lookups, resolved, branches, validate_gamma(gamma), rng)

    def sample(
        self, policy: PolicyLike, tasks: str | Iterable[str] = "train", rollouts: int = 1, seed: int = 0
    ) -> Trajectories:
        """Sample episodes from a known policy.

        Args:
            policy: The policy to evaluate: "uniform", "epsilon:E", a `KnownPolicy` such as an `ArrayPolicy`,
                or a function from a state to action probabilities. None is the optimal policy.
            tasks: A split's name, or task ids.
            rollouts: The number of episodes per task.
            seed: The random seed. An episode depends only on it, the task and the rollout index.

        Returns:
            The episodes, grouped by task.

        Raises:
            InputError: An argument is invalid.
            LimitError: The state graph or the total step budget exceeds its limit.
        """
        rollouts, seed = validate_int("rollouts", rollouts, start=1), validate_int("seed", seed)
        resolved = resolve_known_policy(policy) or EpsilonOptimal(0.0)
        indices = self._get_task_indices(tasks)
        starts = self._get_start_states(indices)
        total_budget = sum(starts.get_state(position)["max_steps"] for position in range(len(indices)))
        with self._lock:
            lookups = self._finder.iter_full_graphs(starts, resolved)
            return sample_trajectories(self.suite, indices, lookups, resolved, rollouts, seed, total_budget)

    def iter_task_graphs(self, tasks: Sequence[int]) -> Iterator[GraphLookup]:
        """Yield uncached graphs of these candidate indices, with one node per distinct state. Internal."""
        return self._finder.iter_full_graphs(self._get_start_states(tasks), None, fresh=True)

    def iter_episode_graphs(
        self, by_task: EpisodesByTask, policy: KnownPolicy | None, every_action: bool
    ) -> Iterator[GraphLookup]:
        """Find graphs that cover the steps of some episodes. Internal.

        Args:
            by_task: The episodes.
            policy: The policy to be evaluated on the graphs, or None for the optimal one.
            every_action: Whether the graphs must also have each step's other actions.

        Returns:
            Lookups whose positions index `by_task.tasks`.
        """
        states = len(by_task.episodes.actions) * (len(self.actions) if every_action else 1)
        extent = QueryExtent(states, every_action, by_task.iter_action_sequences)
        return self._finder.iter_graphs(self._get_start_states(by_task.tasks), policy, extent)

    def get_search_cache(self) -> SearchCache:
        """Return the cache of searched states, or a new one if values do not come from search. Internal."""
        return self._finder.search or SearchCache(self.world)

    def _group_by_task(
        self, episodes: Trajectories | Iterable[EpisodeLike], numbers: Numbers | None
    ) -> EpisodesByTask:
        if not isinstance(episodes, Trajectories):
            episodes = parse_trajectories(self.suite, episodes, numbers)
        if episodes.suite != self.suite:
            raise InputError(f"the trajectories are of {episodes.suite.name}, not of {self.suite.name}")
        return EpisodesByTask(episodes)

    def _get_task_indices(self, tasks: str | Iterable[str] | None) -> list[int]:
        candidates = self.suite.candidates
        if tasks is None:
            return list(range(len(candidates)))
        task_ids = self.suite[tasks].task_ids if isinstance(tasks, str) else tasks
        return list(map(candidates.get_index, task_ids))

    def _get_keyed_states(self, states: Sequence[State]) -> StartStates:
        keys = require_solver(self.world).get_node_keys(states) or list(map(self.world.get_node_key, states))
        return StartStates(keys, states.__getitem__)

    def _get_start_states(self, tasks: Sequence[int]) -> StartStates:
        return StartStates(tasks, lambda position: self.suite.candidates[tasks[position]].initial_state)


def _assemble_values(
    count: int, action_count: int, parts: Iterable[tuple[Any, tuple[np.ndarray, ...]]]
) -> StateValues:
    """Assemble `StateValues` from (row indices, column values) parts."""
    result = StateValues(np.empty(count, np.int32), np.empty(count), *np.empty((2, count, action_count)))
    for rows, columns in parts:
        for column, part in zip(result, columns, strict=True):
            column[rows] = part
    return result


def validate_gamma(gamma: float) -> float:
    """Return `gamma` as a float, or raise InputError unless it is from 0 to 1."""
    return validate_float("gamma", gamma, 0, 1)
