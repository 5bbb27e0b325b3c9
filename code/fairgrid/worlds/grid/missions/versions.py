"""Differences between MiniGrid releases: detection of the installed rules, and emulation of the others.

A state records the rules that it was frozen with. The installed rules are detected by stepping an env, not
by version number, so detection also works for forks and future releases.
"""

import functools
from typing import Any

from minigrid.core.world_object import Ball, Door, Key
from minigrid.envs import GoToObjectEnv, PutNearEnv
from minigrid.envs.babyai import GoToObj
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.verifier import BeforeInstr, ObjDesc, OpenInstr, PutNextInstr

from fairgrid.errors import InputError


def reject_done_actions() -> None:
    """Raise InputError if the environment variable BABYAI_DONE_ACTIONS is set."""
    if verifier.use_done_actions:
        raise InputError("BABYAI_DONE_ACTIONS must be unset: any value, even 0, changes BabyAI's rules")


def _make_probe_env(cls: type, obj: Any) -> Any:
    """Return a reset env of class `cls` whose agent faces `obj`."""
    env = cls()
    env.reset(seed=0)
    env.agent_pos, env.agent_dir = (2, 2), 0
    env.grid.set(3, 2, obj)
    return env


@functools.cache
def is_moved_target_tracked() -> bool:
    """Return whether GoToObject is won beside the object's current cell, not its initial cell."""
    env = _make_probe_env(GoToObjectEnv, Ball("red"))
    env.targetType, env.target_color, env.target_pos = "ball", "red", (0, 0)
    return bool(env.step(env.actions.done)[1])


def _detect_absent_target_counts() -> bool:
    env = _make_probe_env(PutNearEnv, None)
    env.grid.set(3, 3, None)
    env.carrying, env.target_pos = Ball("red"), (3, 3)
    return bool(env.step(env.actions.drop)[1])


def _is_losing_action(obj: Any, instruction: Any, action: str) -> bool:
    reject_done_actions()
    env = _make_probe_env(GoToObj, obj)
    env.instrs = instruction
    instruction.reset_verifier(env)
    _, reward, terminated, _, _ = env.step(env.actions[action])
    return terminated and not reward


def _detect_handover_can_fail() -> bool:
    first, second = (OpenInstr(ObjDesc("door", colour), strict=True) for colour in ("red", "blue"))
    return _is_losing_action(Door("red"), BeforeInstr(first, second), "toggle")


def _detect_any_pickup_fails() -> bool:
    return _is_losing_action(Key("red"), PutNextInstr(ObjDesc("key"), ObjDesc("ball"), strict=True), "pickup")


_DETECTORS = {
    "handover_can_fail": _detect_handover_can_fail,
    "any_pickup_fails": _detect_any_pickup_fails,
    "absent_target_counts": _detect_absent_target_counts,
}


@functools.cache
def has_installed_quirk(quirk: str) -> bool:
    """Return whether the installed MiniGrid has `quirk`."""
    return _DETECTORS[quirk]()


def has_quirk(obj: Any, quirk: str) -> bool:
    """Return whether the env or instruction `obj` has `quirk`. An inverted class negates the default."""
    return has_installed_quirk(quirk) != isinstance(obj, _INVERTED_CLASSES[quirk])


def select_class(quirk: str, quirks: list[str]) -> Any:
    """Return the class that `quirk` affects, in the variant that has it if and only if it is in `quirks`."""
    inverted_class = _INVERTED_CLASSES[quirk]
    return inverted_class.__base__ if has_installed_quirk(quirk) == (quirk in quirks) else inverted_class


class GoToMovedObjectEnv(GoToObjectEnv):
    """Tracks the moved target, for releases that test its initial cell."""

    def step(self, action: Any) -> Any:
        x, y = self.agent_pos
        self.target_pos = (-2, -2)
        for cell in ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)):
            obj = self.grid.get(*cell)
            if obj and (obj.type, obj.color) == (self.targetType, self.target_color):
                self.target_pos = cell
        return super().step(action)


class _InvertedPutNearEnv(PutNearEnv):
    def step(self, action: Any) -> Any:
        held = self.carrying
        observation, reward, *rest = super().step(action)
        if held and not self.carrying and max(abs(self.front_pos - self.target_pos)) <= 1:
            target = self.grid.get(*self.target_pos)
            if not target or (target.type, target.color) != (self.target_type, self.target_color):
                reward = 0 if reward else self._reward()
        return observation, reward, *rest


class _InvertedBeforeInstr(BeforeInstr):
    def verify(self, action: Any) -> str:
        waiting = self.a_done != "success"
        status = super().verify(action)
        if waiting and self.b_done == "failure":
            return "continue" if status == "failure" else "failure"
        return status


class _InvertedPutNextInstr(PutNextInstr):
    def verify_action(self, action: Any) -> str:
        status = super().verify_action(action)
        if action == self.env.actions.pickup and any(self.env.carrying is o for o in self.desc_move.obj_set):
            return "continue" if status == "failure" else "failure"
        return status


_INVERTED_CLASSES: dict[str, type] = {
    "handover_can_fail": _InvertedBeforeInstr,
    "any_pickup_fails": _InvertedPutNextInstr,
    "absent_target_counts": _InvertedPutNearEnv,
}
