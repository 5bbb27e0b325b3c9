"""Episodes recorded at build time. They check that a class is unchanged, and bound its rewards."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fairgrid.errors import FairgridError, InputError
from fairgrid.user_code import wrap_user_errors
from fairgrid.worlds.base import encode_canonical_json
from fairgrid.worlds.hosted.host import Host
from fairgrid.worlds.hosted.schema import RecordedEpisode

_FIRST_ACTION_CODE = ord("0")
_RANDOM_STEP_COUNT = 4096


def _compute_digest(host: Host, seed: int, actions: Iterable[int]) -> str:
    host.start(seed)
    hasher = hashlib.sha256(encode_canonical_json(host.get_state()))
    for action in actions:
        reward, outcome = host.step(action)
        hasher.update(f"{reward + 0.0:.9g} {outcome} ".encode() + host.view.tobytes())
        if outcome:
            break
    hasher.update(encode_canonical_json(host.get_state()))
    return hasher.hexdigest()[:12]


def record_episode(host: Host, seed: int, actions: Sequence[int]) -> RecordedEpisode:
    """Play `actions` from `seed`, and return the episode with a digest of its results."""
    encoded_actions = "".join(chr(_FIRST_ACTION_CODE + action) for action in actions)
    return RecordedEpisode(seed, encoded_actions, _compute_digest(host, seed, actions))


def decode_actions(sample: RecordedEpisode) -> list[int]:
    """Return the action indexes of `sample`."""
    return [ord(character) - _FIRST_ACTION_CODE for character in sample.actions]


def _find_difference(host: Host) -> str | None:
    config, constants = host.config, host.attributes.get_numeric_constants()
    for name, value in config.constants.items():
        if constants.get(name, value) != value:
            return f"its {name} is {float(constants[name]):g}, and was {value.removesuffix('.0')}"
    if (count := getattr(host.outermost.action_space, "n", None)) != len(config.actions):
        return f"it has {count} actions, and had {len(config.actions)}"
    for sample in config.samples:
        actions = decode_actions(sample)
        if not all(0 <= action <= len(config.actions) for action in actions):
            raise InputError(f"a sample's actions must be from 0 to {len(config.actions)}, got {actions}")
        try:
            if _compute_digest(host, sample.seed, actions) != sample.digest:
                return f"seed {sample.seed} starts or plays differently"
        except FairgridError as error:
            return str(error)
    return None


def make_reproduction_error(name: str, cause: str) -> InputError:
    """Return the error for the class `name`, which differs from its suite as `cause` says."""
    return InputError(
        f"{name} does not reproduce this suite's frozen tasks: {cause}. "
        "Name the code that the suite was built with, or build a new suite"
    )


def check_samples(host: Host, name: str) -> None:
    """Raise InputError unless the class `name` reproduces every recorded episode."""
    with wrap_user_errors(name):
        cause = _find_difference(host)
    if cause:
        raise make_reproduction_error(name, cause)


class RewardFloor(NamedTuple):
    """The lowest reward of a non-final step, and of a final step. Both are at most 0."""

    intermediate: float = 0.0
    final: float = 0.0

    def include(self, reward: float, outcome: int) -> "RewardFloor":
        """Return a floor that also covers a step with this `reward` and `outcome`."""
        if outcome:
            return RewardFloor(self.intermediate, min(self.final, reward))
        return RewardFloor(min(self.intermediate, reward), self.final)

    def compute_return(self, step_count: int) -> float:
        """Return the lowest total reward of an episode that has at most `step_count` more steps."""
        return self.intermediate * (step_count - 1) + min(self)


def measure_reward_floor(host: Host) -> RewardFloor:
    """Measure the floor over the suite's recorded episodes, one timeout and seeded random play.

    Args:
        host: An instance of the class. Its episode is overwritten.

    Returns:
        The lowest rewards observed.
    """
    floor, generator = RewardFloor(), random.Random(0)

    def play_episode(seed: int, actions: Iterable[int]) -> None:
        nonlocal floor
        host.start(seed)
        for action in actions:
            floor = floor.include(*host.step(action))
            if host.outcome:
                break

    for sample in host.config.samples:
        play_episode(sample.seed, decode_actions(sample))
    seeds = itertools.cycle(sorted({sample.seed for sample in host.config.samples}) or [0])
    play_episode(next(seeds), itertools.repeat(0, _RANDOM_STEP_COUNT))
    remaining = _RANDOM_STEP_COUNT
    while remaining:
        actions = (int(generator.random() * len(host.config.actions)) for _ in range(remaining))
        play_episode(next(seeds), actions)
        remaining -= host.step_count
    return floor
