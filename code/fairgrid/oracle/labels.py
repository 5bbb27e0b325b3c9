"""Replays trajectories on state graphs, and records the exact values of each step."""

from collections.abc import Iterable, Iterator

import numpy as np

from fairgrid.errors import InputError
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.kernels import LabelArrays, label_episodes
from fairgrid.oracle.mdp import look_up_values
from fairgrid.oracle.policies import KnownPolicy
from fairgrid.oracle.trajectories import Labels, Trajectories
from fairgrid.progress import make_progress_bar


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the integer ranges that have these `starts` and `lengths`."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def describe_target(gamma: float, policy: KnownPolicy | None) -> str:
    """Describe the advantage that `policy` and `gamma` define."""
    description = "A*, the optimal advantage" if policy is None else f"Aπ, the advantage under π = {policy}"
    return f"{description} (γ = {gamma:g})"


class EpisodesByTask:
    """Episodes grouped by task. A `GraphLookup`'s positions index `tasks`, which has no duplicates."""

    def __init__(self, episodes: Trajectories) -> None:
        episodes.check()
        self.episodes, self._order = episodes, episodes.tasks.argsort(kind="stable")
        tasks, self._first_indices, self.counts = np.unique(
            episodes.tasks[self._order], return_index=True, return_counts=True
        )
        self.tasks: list[int] = tasks.tolist()

    def get_episodes(self, positions: np.ndarray) -> np.ndarray:
        """Return the indices of the episodes of the tasks at `positions`."""
        return self._order[concatenate_ranges(self._first_indices[positions], self.counts[positions])]

    def iter_action_sequences(self, position: int) -> Iterator[bytes]:
        """Yield the actions of each episode of the task at `position`."""
        offsets = self.episodes.offsets
        for episode in self.get_episodes(np.array([position])):
            yield self.episodes.actions[offsets[episode] : offsets[episode + 1]].tobytes()

    def iter_with_progress(self, lookups: Iterable[GraphLookup]) -> Iterator[GraphLookup]:
        """Yield `lookups` while updating a progress bar."""
        with make_progress_bar("Labelling", len(self.tasks)) as bar:
            for lookup in lookups:
                yield lookup
                bar.update(len(lookup.positions))


class Labeller:
    """Accumulates labels. Call `add` until every task has been in a graph, then `get_labels`."""

    def __init__(
        self, by_task: EpisodesByTask, gamma: float, policy: KnownPolicy | None, every_action: bool = False
    ) -> None:
        self._by_task, self._episodes, self._gamma, self._policy = by_task, by_task.episodes, gamma, policy
        self._columns = len(self._episodes.suite.world.actions) * every_action
        steps, count = len(self._episodes.actions), len(self._episodes)
        node, distance, step_count = np.empty((3, steps), np.int32)
        reward, value, q_value, advantage = np.empty((4, steps))
        self._per_step = step_count, node, distance, reward, value, q_value, advantage, np.empty(steps, bool)
        self.arrays = LabelArrays(*self._per_step, np.empty(count, np.uint8), np.empty(count, np.int64))
        self._q_values, self._advantages = np.empty((2, steps, self._columns))

    def add(self, lookup: GraphLookup) -> None:
        """Label the episodes of the tasks in `lookup`."""
        values, arrays = lookup.mdp.get_values(self._gamma, self._policy), self.arrays
        episodes = self._by_task.get_episodes(lookup.positions)
        counts = self._by_task.counts[lookup.positions]
        starts = lookup.nodes.repeat(counts), lookup.steps.repeat(counts)
        label_episodes(values, episodes, *starts, self._episodes.offsets, self._episodes.actions, arrays)
        if self._columns:
            step_indices = self.get_labelled_steps(lookup)
            _, self._q_values[step_indices], self._advantages[step_indices] = look_up_values(
                values, arrays.node[step_indices], arrays.step_count[step_indices], self._columns
            )

    def get_labelled_steps(self, lookup: GraphLookup) -> np.ndarray:
        """Return the indices of the steps that `add(lookup)` labelled."""
        episodes = self._by_task.get_episodes(lookup.positions)
        return concatenate_ranges(self._episodes.offsets[episodes], self.arrays.length[episodes])

    def get_labels(self) -> Labels:
        self._check_episode_lengths(self.arrays.length)
        every_action = (self._q_values, self._advantages) if self._columns else (None, None)
        target = describe_target(self._gamma, self._policy)
        return Labels(target, self._episodes.offsets, self.arrays.outcome, *self._per_step, *every_action)

    def _check_episode_lengths(self, step_counts: np.ndarray) -> None:
        action_counts = np.diff(self._episodes.offsets)
        if len(mismatched := (step_counts != action_counts).nonzero()[0]):
            episode = int(mismatched[0])
            raise InputError(
                f"{self._episodes.where(episode)}: the episode ends with action {step_counts[episode]}, "
                f"but {action_counts[episode]} are given"
            )
