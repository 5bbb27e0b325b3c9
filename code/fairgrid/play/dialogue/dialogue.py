"""An episode as a sequence of prompts and replies."""

import os
from typing import Any, Self

from fairgrid.errors import EpisodeError
from fairgrid.play.dialogue import templates
from fairgrid.play.dialogue.game import Game
from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompt import Exchange, Prompt
from fairgrid.worlds.base import State

_MAX_CACHED_KEY_BYTES = 2**17  # per episode; each cached state is about 30 times the size of its node key


class _CachedObservation:
    """The cached text and image of one node. A weak policy revisits the same few nodes on most turns."""

    __slots__ = ("feedback", "image", "state", "text")

    def __init__(self, state: State) -> None:
        self.state = state  # its step_count is that of the first visit
        self.text: str | None = None
        self.image: Picture | None = None
        self.feedback: dict[str, str] = {}  # the feedback line of each action taken from this node


class Dialogue(Game):
    """A text environment: one episode at a time, as prompts and replies.

    Evaluation and all trainer adapters use it. Call `reset`, and then call `step` with the reply to each
    `prompt()` until `done`.

    Args:
        suite: A shipped name, a directory, a Hub id or a loaded suite. A list of them, or a dict of their
            weights, is a mixture; `system` is then that of the current task.
        split: "train" or "validation". If None, tasks are sampled from "train" and any task can be selected
            by id.
        prompting: A `Prompting`, a dict of its fields, or its name. The default is `fairgrid-vlm-v1`.
        text_only: Overrides that field of `prompting`.
        tag: Overrides that field of `prompting`.
        revision: The commit, branch or tag, if `suite` is a Hub id.
        env: The class, or "FILE.py:Class", that a hosted world may run.
        **options: Further keywords for `fairgrid.make`, such as `tile_size`.

    Attributes:
        done: Whether the episode has ended.
        success: Whether the episode ended in success.
        reward: The sum of `rewards`.
        turns: The number of replies played.
        invalid: The number of invalid replies.
        steps: The number of environment steps taken.
        actions: The action of each step, or None for an invalid reply.
        rewards: The reward of each step.
        env: The `TaskEnv`. Like `state`, it holds privileged information that the policy must not see.

    Raises:
        InputError: An argument is invalid, or the world does not support `prompting`.
    """

    _observation: _CachedObservation

    @property
    def system(self) -> str:
        """The system prompt."""
        return self.prompter.system

    @property
    def version(self) -> str:
        """The version name of the prompt text; see `Prompting.version`."""
        return self.prompting.version

    @property
    def text_only(self) -> bool:
        return self.prompting.text_only

    @property
    def tag(self) -> str:
        return self.prompting.tag

    def reset(self, *, seed: int | None = None, **choice: Any) -> None:
        super().reset(seed=seed, **choice)
        self._episode = _generate_episode_key()
        self._first_step = self._initial_state["step_count"]
        self._max_steps = self._initial_state["max_steps"]
        self._examples = self.prompter.get_examples(self.task_id)
        self._feedback_lines: tuple[str, ...] = ()
        self._history: tuple[Exchange, ...] = ()
        self._cache: dict[bytes, _CachedObservation] = {}
        self._update_observation()

    def _update_observation(self) -> None:
        simulator = self.env.simulator
        if not self.prompter.narrator.renders_lazily:  # in such worlds a node key costs as much as a state
            self._observation = _CachedObservation(simulator.get_state(0, copy=False))
            return
        observation = self._cache.get(node_key := simulator.get_node_key(0))
        if observation is None:
            if len(self._cache) * len(node_key) > _MAX_CACHED_KEY_BYTES:
                self._cache = {}
            observation = self._cache[node_key] = _CachedObservation(simulator.get_state(0, copy=False))
        self._observation = observation

    def get_shared_state(self) -> State:
        """Return `state` without copying the objects that other states share. It is read-only. Internal."""
        return self._observation.state | {"step_count": self._first_step + self.steps}

    def text(self) -> str:
        """Format the current turn's user message.

        Returns:
            The text of the message, without its image.

        Raises:
            EpisodeError: `reset` has not been called.
        """
        if not self._started:
            raise EpisodeError("call reset first")
        observation = self._observation
        if observation.text is None:
            observation.text = self.prompter.describe_state(observation.state)
        actions_left = self._max_steps - self._first_step - self.steps
        return templates.format_turn(self.prompting, observation.text, actions_left, self._feedback_lines)

    def _get_image(self) -> Picture | None:
        observation = self._observation
        if observation.image is None:
            # Only the simulator renders at a tile size other than the world's.
            if "tile_size" in self._make_env.keywords and not (self.text_only or self.prompting.partial_view):
                observation.image = Picture.of_frame(self.env.render())
            else:
                observation.image = self.prompter.get_image(observation.state, self.env.simulator)
        return observation.image

    def prompt(self) -> Prompt:
        """Build the policy's observation for the current turn.

        Returns:
            The prompt. Its images are rendered on first access.

        Raises:
            EpisodeError: `reset` has not been called.
        """
        text, step = self.text(), self._first_step + self.steps
        earlier = self._examples + self._history
        return self.prompter.assemble(text, self._get_image(), step, self._episode, earlier)

    def _record_reply(self, reply: str | None) -> None:
        if history_length := self.prompting.history:
            reply = reply if reply and reply.strip() else templates.NO_REPLY
            self._history = (*self._history, Exchange(self.text(), self._get_image(), reply))[
                -history_length:
            ]

    def _apply_action(self, name: str | None) -> None:
        previous = self._observation
        super()._apply_action(name)
        self._update_observation()
        if name is None:
            line = templates.INVALID_FEEDBACK
        elif not (line := previous.feedback.get(name, "")):
            action, state = self._action_indexes[name], self._observation.state
            line = previous.feedback[name] = self.prompter.describe_action(previous.state, action, state)
        self._feedback_lines = (*self._feedback_lines, line)[-self.prompter.feedback_line_count :]

    def branch(self) -> Self:
        """Copy the dialogue at its current state.

        Returns:
            An independent dialogue with an equal prompt, history included, and a new `Prompt.episode`.

        Raises:
            EpisodeError: `reset` has not been called.
        """
        other = super().branch()
        other._episode = _generate_episode_key()
        return other


def _generate_episode_key() -> str:
    """Return a random key. A counter would reveal the task's index in the split to the policy."""
    return os.urandom(8).hex()
