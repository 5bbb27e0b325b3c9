"""Decides whether a terminated episode of a hosted world was won, or refuses where that is ambiguous."""

from typing import NamedTuple

from fairgrid.errors import InputError
from fairgrid.worlds.hosted.schema import HostedConfig


class Termination(NamedTuple):
    """What is observable on the step that terminates an episode."""

    reward: float  # before any wrapper changes it
    mission_reward: float | None  # what `_reward()` returned; MiniGrid calls it on completing a mission
    cell_type: str | None  # of the object under the agent
    front_cell_type: str | None  # of the object that it faces
    has_goal: bool  # whether the board has a `Goal`
    reported_success: bool | None  # from `info`

    @property
    def reached_goal(self) -> bool:
        """MiniGrid also completes its mission on walking into a goal that cannot be overlapped."""
        return self.cell_type == "goal" or (
            self.front_cell_type == "goal" and self.mission_reward is not None
        )


def create_ambiguity_error(env_id: str, cause: str) -> InputError:
    """Return the error that asks the user to state the success rule of `env_id`, because of `cause`."""
    return InputError(
        f"cannot infer which episodes of {env_id} are wins: {cause}. Build with --success goal, mission or "
        'reward (success= in Python), or return info["success"] from step'
    )


def _has_mission_reward(config: HostedConfig, termination: Termination) -> bool:
    """Return whether the step paid `_reward()`, less a step's cost, and did not replace or scale it down."""
    expected = termination.mission_reward
    return expected is not None and termination.reward + (config.step_cost or 0.0) > expected / 2 > 0


def infer_success(config: HostedConfig, termination: Termination) -> bool | None:
    """Return whether `termination` is a win, or None if the board and the reward disagree."""
    if termination.reported_success is not None:
        return termination.reported_success
    if termination.cell_type == "lava":
        return False
    is_positive, completed_mission = termination.reward > 0, _has_mission_reward(config, termination)
    if termination.reached_goal:
        if config.wins_at_goal:  # a positive reward contradicts the assumption that no win pays
            return None if is_positive else True
        return is_positive or completed_mission or None
    if not is_positive and termination.mission_reward is None:
        return False
    if termination.has_goal:
        return None
    if config.win_reward:
        return termination.reward == config.win_reward or None
    return completed_mission or None


def decide_success(config: HostedConfig, termination: Termination) -> bool:
    """Apply `config.success` to `termination`. Raise InputError if an inferred result is ambiguous."""
    is_rewarded = termination.cell_type != "lava" and termination.reward > 0
    match config.success:
        case "goal":
            return termination.reached_goal
        case "mission":
            return termination.mission_reward is not None
        case "reward":
            return is_rewarded
        case "inferred":
            if (is_win := infer_success(config, termination)) is None:
                location = "on a goal" if termination.reached_goal else "without reaching a goal"
                cause = f"an episode terminates {location}, with a reward of {termination.reward:g}"
                raise create_ambiguity_error(config.env_id, cause)
            return is_win
    if termination.reported_success is not None:
        return termination.reported_success
    return is_rewarded or (termination.cell_type == "goal" and config.wins_at_goal)
