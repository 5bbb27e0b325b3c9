"""Plays episodes with the actor, through the same `Dialogue` as evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.policies.local_names import Tokens
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.training.actor import Actor
from fairgrid.training.tasks import TaskSource
from fairgrid.worlds.base import State

TREES_PER_GROUP = 2


class Turn(NamedTuple):
    """One prompt, the sampled reply, and its effect."""

    prompt: Prompt
    tokens: Tokens  # generated tokens, or the chosen action's index; empty if no name was likely enough
    text: str
    cut_off: bool
    reward: float
    is_invalid: bool
    first_step: int  # the number of actions before this turn
    next_node_key: bytes


@dataclass
class Group:
    """One task, with the states that its rollouts have visited, by node key."""

    source: TaskSource
    task_id: str
    start: Dialogue
    states: dict[bytes, State]

    @classmethod
    def create(cls, source: TaskSource, task_id: str) -> Self:
        """Start the task `task_id` of `source`."""
        source.dialogue.reset(task_id=task_id)
        start = source.dialogue.branch()
        return cls(source, task_id, start, {start.get_node_key(): start.state})


@dataclass
class Episode:
    """A rollout of a group's task. Episodes with one `tree` index were forked from each other."""

    group: Group
    dialogue: Dialogue
    turns: list[Turn] = field(default_factory=list)
    tree: int = 0
    is_truncated: bool = False  # by the step limit

    def fork(self, turn_count: int) -> "Episode":
        """Return an independent episode that has played the first `turn_count` turns of this one."""
        dialogue = self.group.start.branch()
        for turn in self.turns[:turn_count]:
            dialogue.step(turn.text, cut_off=turn.cut_off)
        return Episode(self.group, dialogue, self.turns[:turn_count], self.tree)

    def play_turn(self, prompt: Prompt, tokens: Tokens, text: str, cut_off: bool) -> None:
        """Step the dialogue with a reply, and record the turn."""
        dialogue, first_step = self.dialogue, self.dialogue.steps
        result = dialogue.step(text, cut_off=cut_off)
        if (node_key := dialogue.get_node_key()) not in self.group.states:
            self.group.states[node_key] = dialogue.env.simulator.get_state(0, copy=False)
        is_invalid, self.is_truncated = result.cause is not None, result.truncated and not result.terminated
        self.turns.append(
            Turn(prompt, tokens, text, cut_off, result.reward, is_invalid, first_step, node_key)
        )


def play_to_end(episodes: Sequence[Episode], actor: Actor, rng: np.random.Generator) -> None:
    """Play the episodes in lockstep, so that each model call takes a turn of every unfinished one."""
    while episodes := [episode for episode in episodes if not episode.dialogue.done]:
        prompts = [episode.dialogue.prompt() for episode in episodes]
        completions = actor.complete(prompts, rng.integers(2**63, size=len(prompts)).tolist())
        replies = [completion.reply for completion in completions if isinstance(completion.reply, Reply)]
        if not actor.scores_choices:
            for episode, prompt, reply, (_, tokens) in zip(
                episodes, prompts, replies, completions, strict=True
            ):
                episode.play_turn(prompt, tokens, reply.text, reply.cut_off)
            continue
        choices = rng.multinomial(1, np.array([reply.probabilities for reply in replies])).argmax(1).tolist()
        for episode, prompt, choice in zip(episodes, prompts, choices, strict=True):
            if choice < len(prompt.actions):
                episode.play_turn(prompt, (choice,), prompt.actions[choice], False)
            else:
                episode.play_turn(prompt, (), "", False)


def sample_episodes(
    groups: Sequence[Group], group_size: int, actor: Actor, rng: np.random.Generator
) -> list[Episode]:
    """Return `group_size` independent rollouts of each group, group after group."""
    episodes = [Episode(group, group.start.branch()) for group in groups for _ in range(group_size)]
    play_to_end(episodes, actor, rng)
    return episodes


def sample_trees(
    groups: Sequence[Group], group_size: int, actor: Actor, rng: np.random.Generator
) -> list[Episode]:
    """Return the leaves of Tree-GRPO's trees: each is one rollout, with forks at uniformly sampled turns."""
    leaves = []
    for tree, trunk in enumerate(sample_episodes(groups, TREES_PER_GROUP, actor, rng)):
        trunk.tree = tree
        fork_turns = rng.integers(len(trunk.turns), size=group_size // TREES_PER_GROUP - 1)
        leaves += [trunk, *map(trunk.fork, fork_turns.tolist())]
    play_to_end(leaves, actor, rng)
    return leaves


def sample_branch_returns(
    episodes: Sequence[Episode], count: int, actor: Actor, rng: np.random.Generator
) -> np.ndarray:
    """Return [turns, count]: the returns of `count` new rollouts from the state before each turn."""
    returns = []
    for episode in episodes:
        branches, prefix = [], episode.fork(0).dialogue
        for turn in episode.turns:
            branches += [Episode(episode.group, prefix.branch()) for _ in range(count)]
            prefix.step(turn.text, cut_off=turn.cut_off)
        play_to_end(branches, actor, rng)
        returns += [sum(turn.reward for turn in branch.turns) for branch in branches]
    return np.reshape(returns, (-1, count))
