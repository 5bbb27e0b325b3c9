"""Monte Carlo estimates of Aπ for a history-dependent policy, from rollouts of saved dialogues."""

from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Item, NoReplyError, Reply
from fairgrid.evaluation.policies.resolution import PolicyLike, open_policy
from fairgrid.evaluation.runs.episodes import resolve_reply_text
from fairgrid.evaluation.runs.loop import iter_replies
from fairgrid.oracle.oracle import validate_gamma
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.progress import make_progress_bar
from fairgrid.validation import validate_int
from fairgrid.worlds.base import State

MAX_BRANCHES = 2**20


class BranchEstimate(NamedTuple):
    """The result of `branch_advantages`. A standard error is 0 where all branches had the same return.

    Attributes:
        advantages: Aπ of the actions between each dialogue and the next.
        advantage_errors: Their standard errors.
        values: Vπ of each dialogue.
        value_errors: Their standard errors.
        rollouts: The number of rollouts sampled.
        requests: The number of replies requested from the policy.
    """

    advantages: np.ndarray
    advantage_errors: np.ndarray
    values: np.ndarray
    value_errors: np.ndarray
    rollouts: int
    requests: int


class _Branch(Item):
    def __init__(self, checkpoint: Dialogue, position: tuple[int, int], seed: int) -> None:
        self.dialogue, self.position, self._seed = checkpoint.branch(), position, seed
        self.choices, self._first_step = checkpoint.prompter.actions, checkpoint.steps
        self.past_actions: list[str | None] = []

    @property
    def key(self) -> str:
        return f"{self.dialogue.task_id}:{self.position}:{self.dialogue.steps}"

    @property
    def state(self) -> State:
        return self.dialogue.state

    def prompt(self) -> Prompt:
        return self.dialogue.prompt()

    def apply_reply(self, reply: Reply) -> str | None:
        dialogue, text = self.dialogue, resolve_reply_text(self.dialogue, reply, self._seed, self.key)
        cause = dialogue.step(text, cut_off=reply.cut_off).cause
        self.past_actions += dialogue.actions[self._first_step + len(self.past_actions) :]
        self.done = dialogue.done
        return cause


def _sum_discounted_rewards(earlier: Dialogue, later: Dialogue, gamma: float) -> float:
    return sum(reward * gamma**delay for delay, reward in enumerate(later.rewards[earlier.steps :]))


def branch_advantages(
    dialogues: Sequence[Dialogue],
    policy: PolicyLike,
    branches: int = 16,
    *,
    gamma: float = 1.0,
    seed: int = 0,
    concurrency: int | None = None,
) -> BranchEstimate:
    """Estimate Vπ at several points of one episode, and Aπ of the turns between them, without bias.

    A value is the mean return of new rollouts from a dialogue, including its history. An advantage is the
    reward between two dialogues, plus the later value, minus the earlier one. It works in every world.

    Args:
        dialogues: `Dialogue.branch()` of one episode before each turn and after the last; none is changed.
        policy: As for `run_eval`. Each rollout has a new `Prompt.episode`, so the policy must read its
            history from the prompt.
        branches: Rollouts from each dialogue; at least 2.
        gamma: The discount factor per step.
        seed: The seed for sampling from a policy that returns probabilities.
        concurrency: The number of concurrent requests; by default the policy's own setting.

    Returns:
        The estimates, their standard errors and their cost.

    Raises:
        InputError: `dialogues` are not successive states of one episode, or an argument is out of range.
        NoReplyError: A request to the policy failed. Omitting that rollout would bias the estimate.
    """
    dialogues, gamma = list(dialogues), validate_gamma(gamma)
    validate_int("branches", branches, MAX_BRANCHES + 1, 2)
    if not dialogues or not all(isinstance(checkpoint, Dialogue) for checkpoint in dialogues):
        raise InputError(
            f"dialogues must be a non-empty list of `dialogue.branch()` results, got {dialogues!r:.80}"
        )
    for index, (earlier, later) in enumerate(pairwise(dialogues), 1):
        follows = later.task_id == earlier.task_id and later.actions[: earlier.steps] == earlier.actions
        if not follows or later.steps == earlier.steps:
            raise InputError(
                f"dialogues[{index}] must continue dialogues[{index - 1}], got steps={later.steps} after "
                f"steps={earlier.steps}; save each state of one episode with `dialogue.branch()`"
            )
    unfinished = [index for index, checkpoint in enumerate(dialogues) if not checkpoint.done]

    pending = (
        _Branch(dialogues[index], (index, rollout), seed)
        for index in unfinished
        for rollout in range(branches)
    )
    returns, requests = np.zeros((len(dialogues), branches)), 0
    with (
        open_policy(policy, dialogues[0].env.task_suite, seed) as opened_policy,
        make_progress_bar("Branching", len(unfinished) * branches, "rollout") as progress_bar,
        closing(
            iter_replies(
                pending, opened_policy, opened_policy.batch_size, concurrency or opened_policy.concurrency
            )
        ) as replies,
    ):
        for branch, reply in replies:
            if isinstance(reply, NoReplyError):
                raise reply
            branch.apply_reply(reply)
            requests += 1
            if branch.done:
                returns[branch.position] = _sum_discounted_rewards(
                    dialogues[branch.position[0]], branch.dialogue, gamma
                )
                branch.dialogue.close()
                progress_bar.update()
    values, errors = returns.mean(axis=1), returns.std(axis=1, ddof=1) / np.sqrt(branches)
    rewards = np.array([_sum_discounted_rewards(*pair, gamma) for pair in pairwise(dialogues)])
    discounts = gamma ** np.diff([checkpoint.steps for checkpoint in dialogues])
    advantages = rewards + discounts * values[1:] - values[:-1]
    advantage_errors = np.hypot(discounts * errors[1:], errors[:-1])
    return BranchEstimate(advantages, advantage_errors, values, errors, len(unfinished) * branches, requests)
