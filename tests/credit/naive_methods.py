"""The credit methods, one step at a time in plain Python, as a reference for the vectorised ones."""

import math
from collections import Counter
from statistics import mean
from typing import NamedTuple

import numpy as np

from fairgrid.credit.rollouts import Rollouts


class Step(NamedTuple):
    reward: float
    state: object = None
    value: float = 0
    is_milestone: bool = False
    penalty: float = 0


class Episode(NamedTuple):
    group: object
    tree: object
    steps: list[Step]
    final_state: object = None
    ending: str = "failure"

    @property
    def next_states(self):
        return [*(step.state for step in self.steps[1:]), self.final_state]


def build_rollouts(episodes, has_penalties, describe_state=str):
    def get_column(name):
        return [[getattr(step, name) for step in episode.steps] for episode in episodes]

    return Rollouts.of(
        get_column("reward"),
        [episode.group for episode in episodes],
        get_column("state"),
        get_column("value"),
        lambda count: np.concatenate(get_column("value"))[:, None] + np.arange(-4, 5),
        next_states=[episode.next_states for episode in episodes],
        successes=[episode.ending == "success" for episode in episodes],
        truncations=[episode.ending == "truncation" for episode in episodes],
        milestones=get_column("is_milestone"),
        describe_state=describe_state,
        trees=[episode.tree for episode in episodes],
        penalties=get_column("penalty") if has_penalties else None,
    )


class Row:
    """One step, with its episode's data."""

    def __init__(self, episode, time):
        self.episode, self.time, self.remaining_steps = episode, time, episode.steps[time:]
        self.reward, self.state, self.value, _, self.penalty = episode.steps[time]
        self.next_state, self.is_last = episode.next_states[time], len(self.remaining_steps) == 1
        self.episode_return = sum(step.reward for step in episode.steps) - self.penalty
        self.history = [step.state for step in episode.steps[: time + 1]]
        self.segment_index = sum(step.is_milestone for step in episode.steps[:time])
        next_values = [*(step.value for step in self.remaining_steps[1:]), 0]
        self.td_errors = [
            s.reward + v - s.value for s, v in zip(self.remaining_steps, next_values, strict=True)
        ]

    def compute_return(self, gamma=0.95):
        return (
            sum(step.reward * gamma**delay for delay, step in enumerate(self.remaining_steps)) - self.penalty
        )


def standardize(value, samples, epsilon=None, ddof=1, weights=None):
    """Subtract the weighted mean and, unless `epsilon` is None, divide by the standard deviation."""
    if max(samples) - min(samples) < 1e-11 * max(map(abs, samples)) or not any(samples):
        return 0
    pairs = list(zip(samples, weights or [1] * len(samples), strict=True))
    count = round(sum(weight for _, weight in pairs))
    average = sum(sample * weight for sample, weight in pairs) / count
    variance = sum(weight * (sample - average) ** 2 for sample, weight in pairs) / max(count - ddof, 1)
    deviation = value - average if abs(value - average) > 1e-13 else 0
    return deviation / (1 if epsilon is None else math.sqrt(variance) + epsilon)


def compute_sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


class NaiveMethods:
    def __init__(self, episodes):
        self.rows = [Row(episode, time) for episode in episodes for time in range(len(episode.steps))]

    def compute_credit(self, name, **options):
        base_name, _, variant = (
            name.partition("-") if name.endswith(("-std", "-timed", "-steps")) else (name, "", "")
        )
        options = {"std": {"std": True}, "timed": {"timed": True}, "steps": {"over_steps": True}, "": {}}[
            variant
        ] | options
        method = getattr(self, "compute_" + base_name.replace("-", "_").replace("++", "_plus_plus"))
        return [
            method(row, [other for other in self.rows if other.episode.group == row.episode.group], **options)
            for row in self.rows
        ]

    def compute_grpo(self, row, group, over_steps=False, epsilon=0):
        weights = [1 if over_steps else 1 / len(other.episode.steps) for other in group]
        return standardize(row.episode_return, [other.episode_return for other in group], epsilon, 1, weights)

    def compute_dr_grpo(self, row, group, over_steps=False):
        return self.compute_grpo(row, group, over_steps, None)

    def compute_rloo(self, row, group, over_steps=False):
        if over_steps:
            others = [other.episode_return for other in group if other is not row]
            return row.episode_return - mean(others or [row.episode_return])
        means = {
            index - other.time: mean(
                r.episode_return for r in group[index - other.time :][: len(other.episode.steps)]
            )
            for index, other in enumerate(group)
        }
        own_mean = means.pop(group.index(row) - row.time)
        return row.episode_return - mean(means.values() or [own_mean])

    def compute_gigpo(self, row, group, std=False, timed=False, over_steps=False, epsilon=0):
        epsilon = epsilon if std else None
        peers = [
            other for other in group if other.state == row.state and (other.time == row.time or not timed)
        ]
        step_term = standardize(row.compute_return(), [peer.compute_return() for peer in peers], epsilon)
        return self.compute_grpo(row, group, over_steps, epsilon) + step_term

    def compute_hgpo(self, row, group, epsilon=0):
        levels = {}
        for length in range(1, min(row.time + 1, 3) + 1):
            returns = [
                other.compute_return() for other in group if other.history[-length:] == row.history[-length:]
            ]
            if advantage := standardize(row.compute_return(), returns, epsilon, ddof=0):
                levels[length + 1] = advantage
        return sum(weight * advantage for weight, advantage in levels.items()) / (sum(levels) or 1)

    def compute_reinforce(self, row, group):
        return row.compute_return(1)

    def compute_reinforce_plus_plus(self, row, group, epsilon=0):
        return standardize(row.compute_return(1), [other.compute_return(1) for other in self.rows], epsilon)

    def compute_gae(self, row, group, epsilon=0):
        return sum(error * 0.95**delay for delay, error in enumerate(row.td_errors)) - row.penalty

    def compute_vineppo(self, row, group):
        return row.td_errors[0] - row.penalty

    def compute_graphgpo(self, row, group, over_steps=True, epsilon=1e-6):
        """Compute in the source's units, where a success pays 10."""
        targets = {
            r: "SUCCESS" if r.is_last and r.episode.ending == "success" else r.next_state for r in group
        }
        distances, frontier = {}, {"SUCCESS"}
        while frontier:
            distances |= dict.fromkeys(frontier, max(distances.values(), default=-1) + 1)
            frontier = {other.state for other in group if targets[other] in frontier} - distances.keys()
        returns = {
            other: 10 * 0.1 ** distances.get(targets[other], max(distances.values()) + 1) - 10 * other.penalty
            for other in group
            if other.state == row.state
        }
        weights = [1 if over_steps else 1 / len(other.episode.steps) for other in group]
        episode_returns = [10 * other.episode_return for other in group]
        episode_term = standardize(10 * row.episode_return, episode_returns, epsilon, 1, weights)
        return episode_term + standardize(returns[row], list(returns.values()), epsilon)

    def compute_rewardflow(self, row, group, over_steps=True):
        values = {}
        for other in group:
            values.setdefault(other.state, 0)
            values.setdefault(other.next_state, other.reward)
        edges = {(other.state, other.next_state) for other in group if other.state != other.next_state}
        for _ in range(250):
            for state, next_state in edges:
                values[state] = max(values[state], 0.9 * values[next_state])

        def compute_return(other):
            is_truncated = other.is_last and other.episode.ending == "truncation"
            return (
                other.reward if is_truncated else values[other.next_state] - values[other.state]
            ) - other.penalty

        baseline = mean(compute_return(other) for other in group if other.state == row.state)
        return self.compute_dr_grpo(row, group, over_steps) + compute_return(row) - baseline

    def compute_beacon(self, row, group, over_steps=True):
        def compute_return(other):
            returns = (0.95**delay for delay, step in enumerate(other.remaining_steps) if step.is_milestone)
            return next(returns, 0) - other.penalty

        baseline = mean(compute_return(other) for other in group if other.segment_index == row.segment_index)
        return self.compute_dr_grpo(row, group, over_steps) + compute_return(row) - baseline

    def compute_tfidf(self, text):
        vector = {}
        for word, count in Counter(word for word in text.split() if len(word) > 1).items():
            document_count = sum(word in other.state.split() for other in self.rows)
            vector[word] = count * (math.log((1 + len(self.rows)) / (1 + document_count)) + 1)
        return Counter({word: weight / math.hypot(*vector.values()) for word, weight in vector.items()})

    def compute_proxmo(self, row, group, over_steps=True):
        vectors = {state: self.compute_tfidf(state) for state in {other.state for other in group}}
        weights = [
            math.exp(
                sum(weight * vectors[other.state][word] for word, weight in vectors[row.state].items()) / 0.1
            )
            for other in group
        ]
        baseline = np.average([other.compute_return() for other in group], weights=weights)
        success_rate = mean(other.episode.ending == "success" for other in group if other.is_last)
        logit = (1 - success_rate) ** 4 if row.episode.ending == "success" else -(success_rate**4)
        scale = 1 + 0.05 * (compute_sigmoid(logit) - 0.5) / (compute_sigmoid(1) - 0.5)
        return scale * self.compute_dr_grpo(row, group, over_steps) + row.compute_return() - baseline

    def compute_tree_grpo(self, row, group, over_steps=False, epsilon=1e-6):
        tree = [other for other in group if other.episode.tree == row.episode.tree]
        return sum(self.compute_grpo(row, rows, over_steps, epsilon) for rows in (tree, group))
