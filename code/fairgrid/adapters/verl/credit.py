"""The record of an episode that an agent loop sends to the trainer, and the credit computed from it."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from fairgrid.credit.method_lookup import CreditMethod, load_method
from fairgrid.credit.methods import METHODS, checked_credit
from fairgrid.credit.rollouts import Rollouts
from fairgrid.credit.state_paths import index_state_paths
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.oracle.trajectories import compute_offsets
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.game import TurnResult

NAME = "fairgrid"  # of the agent loop, the estimator, the settings, and the record in `extra_fields`
_MISSING_INPUTS = {"gae": "a critic's values", "vineppo": "branch rollouts", "tree-grpo": "branch rollouts"}


class EpisodeRecord(msgspec.Struct):
    """The inputs of a credit method for one episode, with one step per turn.

    Attributes:
        rewards: The reward of each turn.
        anchors: The anchor of the initial state, and then of the state after each turn.
        milestones: The milestones that hold in each anchor's state.
        descriptions: The text of each anchor's state, if the world has text.
        success: Whether the episode ended in success.
        truncated: Whether a step or turn limit ended it.
    """

    rewards: list[float] = []
    anchors: list[str] = []
    milestones: dict[str, tuple[str, ...]] = {}
    descriptions: dict[str, str] = {}
    success: bool = False
    truncated: bool = False

    def append_state(self, dialogue: Dialogue) -> None:
        """Record the current state of `dialogue`."""
        self.anchors.append(anchor := dialogue.env.anchor(time=False))
        if anchor not in self.milestones:
            self.milestones[anchor] = dialogue.world.scorer.get_milestones(dialogue.state)
            with suppress(UnsupportedError):
                self.descriptions[anchor] = dialogue.world.narrator.describe(dialogue.state)

    def append_turn(self, dialogue: Dialogue, result: TurnResult, reward: float) -> None:
        """Record the turn that `dialogue` has just played, as the last one so far."""
        self.rewards.append(reward)
        self.success, self.truncated = result.success, not result.terminated
        self.append_state(dialogue)


def resolve_method(method: str, options: Mapping[str, Any]) -> CreditMethod:
    """Look up or load a credit method, and bind its options.

    Args:
        method: A key of `METHODS`, or "FILE.py:FUNCTION".
        options: Keyword arguments of the method.

    Returns:
        The method with `options` bound.

    Raises:
        InputError: `method` is unknown, or does not accept `options`.
        UnsupportedError: `method` needs data that verl does not give to an estimator.
    """
    if missing_input := _MISSING_INPUTS.get(str(method).strip().lower()):
        raise UnsupportedError(f"method {method!r} needs {missing_input}, which verl gives to no estimator")
    supported_methods = {key: METHODS[key] for key in METHODS if key not in _MISSING_INPUTS}
    name, function, sha256 = load_method(method, supported_methods)
    try:
        inspect.signature(function).bind(None, **options)
    except TypeError as error:
        raise InputError(f"credit.options must be arguments of {name}, got {options}: {error}") from error
    return CreditMethod(name, functools.partial(function, **options), sha256)


def compute_credit(
    method: CreditMethod, episodes: Sequence[EpisodeRecord], group_keys: Sequence[str]
) -> list[np.ndarray]:
    """Apply a credit method to a batch.

    Args:
        method: The credit method.
        episodes: Every episode of the batch.
        group_keys: Per episode, the key of its group.

    Returns:
        Per episode, the advantage of each turn.
    """
    milestones = {anchor: value for each in episodes for anchor, value in each.milestones.items()}
    descriptions = {anchor: value for each in episodes for anchor, value in each.descriptions.items()}
    pairs = zip(group_keys, episodes, strict=True)
    paths = ([(group_key, anchor) for anchor in episode.anchors] for group_key, episode in pairs)
    state_fields = index_state_paths(paths, lambda key: milestones[key[1]], lambda key: descriptions[key[1]])
    if len(descriptions) < len(milestones):
        state_fields["describe_state"] = None
    rollouts = Rollouts(
        offsets=compute_offsets(len(episode.rewards) for episode in episodes),
        rewards=np.concatenate([episode.rewards for episode in episodes]),
        groups=np.unique(group_keys, return_inverse=True)[1],
        successes=np.array([episode.success for episode in episodes]),
        truncations=np.array([episode.truncated for episode in episodes]),
        **state_fields,
    )
    return rollouts.split(checked_credit(method.name, method.function, rollouts))
