"""The conversion of replies to environment steps, shared by evaluation and replay."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from fairgrid.errors import EpisodeError
from fairgrid.play.dialogue.prompter import check_mixable, get_prompter
from fairgrid.play.dialogue.prompting import PromptingLike, resolve_prompting
from fairgrid.play.env import TaskEnv
from fairgrid.suite.mixture import SuitesLike, get_members, load_suites
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED, State


class _TurnTuple(NamedTuple):
    action: str | None
    reward: float
    terminated: bool
    truncated: bool
    success: bool


class TurnResult(_TurnTuple):
    """The result of one reply. It unpacks as `action, reward, terminated, truncated, success`.

    Attributes:
        action: The first action played. None if the reply was invalid or the episode had already ended.
        reward: The sum of `rewards`.
        actions: The actions played, excluding any that followed the end of the episode.
        rewards: The reward of each step. An invalid reply takes one step.
        cause: Why the reply was invalid, as a key of `fairgrid.play.dialogue.grammar.CAUSES`, or None.
    """

    actions: tuple[str, ...] = ()
    rewards: tuple[float, ...] = ()
    cause: str | None = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


def _make_task_env(*arguments: Any, **options: Any) -> TaskEnv:
    """Create an env that computes no observations, because prompts are built from the state."""
    env = TaskEnv(*arguments, **options)
    env.simulator.disable_observations()
    return env


class Game:
    """An episode driven by replies, without prompts. `Dialogue` adds them and documents the arguments."""

    def __init__(
        self,
        suite: SuitesLike = DEFAULT_SUITE,
        split: str | None = None,
        *,
        prompting: PromptingLike = None,
        text_only: bool | None = None,
        tag: str | None = None,
        revision: str | None = None,
        env: str | type | None = None,
        **options: Any,
    ) -> None:
        suite = load_suites(suite, revision=revision, env=env)
        members = get_members(suite)
        self._task_suite, self.world = members[0], members[0].world
        self.prompting = resolve_prompting(prompting, text_only=text_only, tag=tag)
        check_mixable(members, self.prompting)
        self.prompter = get_prompter(members[0], self.prompting)
        observation = self.world.spec.cheapest_observation
        self._make_env = functools.partial(_make_task_env, suite, split, observation, **options)
        self.env = self._make_env()
        self._action_indexes = {name: index for index, name in enumerate(self.world.actions)}
        self._started = False
        self._reset_totals(0)

    def _reset_totals(self, outcome: int) -> None:
        self._terminated, self._truncated = bool(outcome & TERMINATED), bool(outcome & TRUNCATED)
        self.done, self.success = self._terminated or self._truncated, bool(outcome & SUCCESS)
        self.reward, self.steps, self.turns, self.invalid = 0.0, 0, 0, 0
        self.actions: list[str | None] = []
        self.rewards: list[float] = []
        self._state: State | None = None

    def reset(self, *, seed: int | None = None, **choice: Any) -> None:
        """Start an episode.

        Args:
            seed: The seed of the task sequence.
            **choice: `task_id`, `index` or `state`, to select the task instead of sampling it.

        Raises:
            InputError: `choice` has an unknown key, or names no valid task or state.
        """
        self.env.reset(seed=seed, options=choice)
        if (suite := self.env.task_suite) is not self._task_suite:  # another member of a mixture
            self._task_suite, self.world = suite, suite.world
            self.prompter = get_prompter(suite, self.prompting)
        self._initial_state, self._started = self.env.simulator.get_state(0, copy=False), True
        self._reset_totals(self.world.get_outcome(self._initial_state))

    @property
    def state(self) -> State:
        """The full current state. It holds privileged information that the policy must not see."""
        if self._state is None:
            self._state = self.env.get_state()
        return self._state

    @property
    def task_id(self) -> str:
        return self.env.task_id

    def get_node_key(self) -> bytes:
        """Return bytes that are equal for equal states of one task, ignoring the step count."""
        return self.env.simulator.get_node_key(0)

    def step(
        self, reply: str | None, *, cut_off: bool = False, watch: Callable[[Self], object] | None = None
    ) -> TurnResult:
        """Play a reply. An invalid reply takes one step. After the episode ends, a reply has no effect.

        Args:
            reply: The model's output text.
            cut_off: Whether the reply hit a token limit, which makes it invalid.
            watch: A callback that receives this object after each step.

        Returns:
            The actions played, their rewards and the episode's end flags.

        Raises:
            EpisodeError: `reset` has not been called.
            InputError: `reply` is neither a string nor None.
        """
        if not self._started:
            raise EpisodeError("call reset first")
        if self.done:
            return TurnResult(None, 0.0, self._terminated, self._truncated, self.success)
        names, cause = self.prompter.parse_reply(reply, cut_off)
        self._record_reply(reply)
        first_step = self.steps
        for name in names or (None,):
            self._apply_action(name)
            if watch:
                watch(self)
            if self.done:
                break
        self.turns += 1
        rewards = tuple(self.rewards[first_step:])
        action, reward = self.actions[first_step], sum(rewards)
        result = TurnResult(action, reward, self._terminated, self._truncated, self.success)
        result.actions, result.rewards, result.cause = names[: len(rewards)], rewards, cause
        return result

    def _record_reply(self, reply: str | None) -> None:
        """Handle a reply before it is played. `Dialogue` overrides this hook."""

    def _apply_action(self, name: str | None) -> None:
        step_result = self.env.skip() if name is None else self.env.step(self._action_indexes[name])
        _, reward, self._terminated, self._truncated, info = step_result
        self.done, self.success, self._state = self._terminated or self._truncated, info["success"], None
        self.reward += reward
        self.steps += 1
        self.invalid += name is None
        self.actions.append(name)
        self.rewards.append(reward)

    def branch(self) -> Self:
        """Return an independent copy with the same state, past actions and totals."""
        state, other = self.state, copy.copy(self)
        other.env = self._make_env()
        # `reset` would also hash the state and observe it.
        other.env._set_state(self.task_id, state, self.env.task_suite)
        other.actions, other.rewards, other._state = self.actions.copy(), self.rewards.copy(), None
        return other

    def close(self) -> None:
        """Release the simulator."""
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
