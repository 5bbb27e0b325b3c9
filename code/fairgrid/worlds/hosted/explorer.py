"""Computes the transitions of a deterministic hosted world by calling the class's own `step`.

A node is a state without `step_count`. That is sound only if nothing but the success reward depends on
`step_count`, so each step runs with a `SymbolicStepCount`, and one that reads it is rerun at every value.
Most steps only move the agent, so a node is the agent's pose and a snapshot of all other attributes, which
many nodes share.
"""

import base64
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import msgspec
import numpy as np
from minigrid.minigrid_env import MiniGridEnv

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.base import SUCCESS, TERMINATED, State
from fairgrid.worlds.hosted.checkpoint import Checkpoint
from fairgrid.worlds.hosted.host import Host
from fairgrid.worlds.hosted.renderer import has_override

_NO_POSE = {"agent_pos": None, "agent_dir": None, "step_count": None}
_POSE_FIELDS = dict.fromkeys(("agent_pos", "agent_dir", "step_count", "picture", "hidden"))
_POSITIONS: dict[type, Callable[[Any], Any]] = {tuple: tuple, list: list, np.ndarray: np.array}
_MAX_CACHED_CHECKPOINTS = 1024
_SNAPSHOT_COST = 20  # in steps


class StepCountAccessError(BaseException):
    """A step depends on `step_count`. Not an Exception, which user code might catch."""


class ViewAccessError(BaseException):
    """A step reads its observation."""


def _raise_step_count_access(*args: Any, **kwargs: Any) -> NoReturn:
    raise StepCountAccessError


def _raise_view_access(*args: Any) -> NoReturn:
    raise ViewAccessError


class TimeDependentValue:
    """A number computed from `step_count`. Arithmetic propagates it, and reading its value raises."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves the arithmetic to these methods

    def _derive_value(self, *operands: Any) -> "TimeDependentValue":
        return TimeDependentValue()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _derive_value
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __neg__ = __abs__ = _derive_value
    __bool__ = __int__ = __float__ = __index__ = __round__ = __hash__ = __str__ = _raise_step_count_access
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __format__ = __repr__ = _raise_step_count_access
    __getattr__ = _raise_step_count_access


class SymbolicStepCount(TimeDependentValue):
    """A `step_count` before the last step. It can be incremented and compared with `max_steps`."""

    __slots__ = ("increment", "limit")

    def __init__(self, limit: int, increment: int = 0) -> None:
        self.limit, self.increment = limit, increment

    def __add__(self, other: Any) -> TimeDependentValue:
        if type(other) is int:
            return SymbolicStepCount(self.limit, self.increment + other)
        return TimeDependentValue()

    def _compare_with_limit(self, other: Any) -> bool:
        if self.increment > 1 or isinstance(other, TimeDependentValue) or other != self.limit:
            raise StepCountAccessError
        return False

    __ge__ = __gt__ = __eq__ = _compare_with_limit  # type: ignore[assignment]
    __hash__ = _raise_step_count_access

    def __lt__(self, other: Any) -> bool:  # type: ignore[override]
        return not self._compare_with_limit(other)


class ViewPlaceholder:
    """Replaces the observation, whose computation is nine tenths of a step."""

    __slots__ = ()
    __getitem__ = __setitem__ = __getattr__ = __iter__ = __contains__ = __or__ = __len__ = _raise_view_access


class StochasticStepError(UnsupportedError):
    """A step used a random generator, so the world has no exact solver."""

    def __init__(self, message: str = "its steps draw at random") -> None:
        super().__init__(message)


class Node(NamedTuple):
    """A state without its step count. Equal nodes of different explorers are equal states."""

    snapshot: str
    x: int
    y: int
    direction: int
    position_type: type
    ending: int
    max_steps: int


class Edges(NamedTuple):
    """The successor and the reward of each action in one node."""

    successors: list[int]
    rewards: list[float]  # for a success, before the time decay
    step_cost: int  # the work of computing them, in calls of `step`


def _make_time_dependence_error(subject: str) -> UnsupportedError:
    return UnsupportedError(f"{subject} depends on step_count in a way that the search does not cover")


def _encode_without_pose(state: State) -> bytes | None:
    """Return a key that is equal for states that differ only in the pose, its images and `step_count`.

    Returns:
        None unless `hidden` stores the pose of `state` as a tuple and an integer.
    """
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):  # an invalid state
        layers, extra, shapes = msgspec.json.decode(state["hidden"])
        pose = layers[0].pop("agent_pos"), layers[0].pop("agent_dir")
        if pose == (["tuple", *state["agent_pos"]], state["agent_dir"]):
            view = extra[1][3]  # see `Host.encode_hidden_state`
            view[3] = len(base64.b64decode(view[3]))
            return msgspec.json.encode((layers, extra, shapes, state | _POSE_FIELDS))
    return None


class Explorer:
    """A lazily expanded state graph."""

    def __init__(self, make_host: Callable[[], Host], win_decay: float | None) -> None:
        """Start an empty graph. If `win_decay` is None, it is inferred from the first success."""
        self._make_host, self.win_decay = make_host, win_decay
        self._state_host = make_host()
        self._set_host(make_host(), skip_view=True)
        self._actions = range(len(self._host.config.actions))
        self.nodes: list[Node] = []
        self._node_indexes: dict[Node, int] = {}
        self._edges: dict[int, Edges] = {}
        self._snapshots: dict[str, str] = {}
        self._restored_nodes: dict[bytes | None, Node] = {}  # by `_encode_without_pose`
        self._last_step_checked: set[int] = set()

    def _set_host(self, host: Host, skip_view: bool) -> None:
        self._host, self._variables = host, vars(host.env)
        self._checkpoints: dict[str, Checkpoint] = {}
        self._loaded_snapshot = ""
        if skip_view and not has_override(host.env, MiniGridEnv, "gen_obs", "gen_obs_grid"):
            host.attributes.set_fixed_attribute("gen_obs", ViewPlaceholder)

    def find_cached_node(self, state: State) -> Node | None:
        """Return the node of `state` if it was added in any pose, or else None. This runs no user code."""
        if (node := self._restored_nodes.get(_encode_without_pose(state))) is None:
            return None
        x, y = state["agent_pos"]
        return node._replace(x=x, y=y, direction=state["agent_dir"])

    def add_state(self, state: State) -> int:
        return self._intern_node(self.find_cached_node(state) or self._restore_node(state))

    def _restore_node(self, state: State) -> Node:
        host, self._loaded_snapshot = self._host, ""
        host.restore(state)
        if host.env.step_count != host.step_count:
            raise _make_time_dependence_error("its own count of steps")
        pose = self._pop_pose()
        node = Node(self._intern_snapshot(), *pose, host.ending, host.max_steps)
        if key := _encode_without_pose(state):
            self._restored_nodes[key] = node
        return node

    def get_node_state(self, index: int, step_count: int) -> State:
        node, host = self.nodes[index], self._state_host
        host.attributes.load(node.snapshot)
        self._set_pose(vars(host.env), node, step_count)
        host.step_count, host.ending = step_count, node.ending
        host.recompute_view()
        return host.get_state()

    def _intern_node(self, node: Node) -> int:
        if (index := self._node_indexes.get(node)) is None:
            index = self._node_indexes[node] = len(self.nodes)
            self.nodes.append(node)
        return index

    def _intern_snapshot(self) -> str:
        text = self._host.attributes.save().text
        return self._snapshots.setdefault(text, text)

    def _pop_pose(self) -> tuple[int, int, int, type]:
        variables = self._variables
        position, direction = variables["agent_pos"], variables["agent_dir"]
        variables.update(_NO_POSE)
        return int(position[0]), int(position[1]), int(direction), type(position)

    @staticmethod
    def _set_pose(variables: dict[str, Any], node: Node, step_count: Any) -> None:
        variables["agent_pos"] = _POSITIONS.get(node.position_type, tuple)((node.x, node.y))
        variables["agent_dir"], variables["step_count"] = node.direction, step_count

    def _load_snapshot(self, snapshot: str) -> Checkpoint:
        if (checkpoint := self._checkpoints.get(snapshot)) is None:
            if len(self._checkpoints) >= _MAX_CACHED_CHECKPOINTS:
                self._checkpoints.clear()
            self._host.attributes.load(snapshot)
            self._variables.update(_NO_POSE)
            checkpoint = self._checkpoints[snapshot] = self._host.attributes.make_checkpoint()
        elif self._loaded_snapshot != snapshot:
            checkpoint.restore(generators=False)
        self._loaded_snapshot = snapshot
        return checkpoint

    def _try_action(
        self, node: Node, action: int, step_count: Any, checkpoint: Checkpoint, serialize: bool = True
    ) -> tuple[Node, float]:
        """Return the successor and reward, and restore the node's snapshot. A timeout is not an ending."""
        # Without `serialize`, the successor has the snapshot of `node`.
        host, changed = self._host, True
        try:
            self._set_pose(self._variables, node, step_count)
            result = host.call_step(action)
            next_count = self._variables["step_count"]
            is_symbolic = type(next_count) is SymbolicStepCount
            if isinstance(next_count, TimeDependentValue) and not is_symbolic:
                raise StepCountAccessError
            if (next_count.increment if is_symbolic else next_count - step_count) != 1:
                raise UnsupportedError("its step does not add exactly 1 to step_count")
            ending = host.compute_ending(result) if result[2] or result[3] else 0
            if type(step_count) is int and step_count + 1 == node.max_steps:
                ending &= TERMINATED | SUCCESS
            reward, pose = float(result[1]), self._pop_pose()
            changed = checkpoint.has_changed()
            snapshot = self._intern_snapshot() if changed and serialize else node.snapshot
            if changed and host.max_steps != node.max_steps:
                raise UnsupportedError("its step changes max_steps")
            return Node(snapshot, *pose, ending, node.max_steps), reward
        finally:
            if changed:
                checkpoint.restore(generators=False)

    def _try_at_every_step(
        self, node: Node, action: int, checkpoint: Checkpoint
    ) -> tuple[Node, float, float]:
        """Return the successor, the reward before any time decay, and the decay."""
        successor, first_reward = self._try_action(node, action, 0, checkpoint)
        decay = 0.0
        for step_count in range(1, node.max_steps):
            other_successor, reward = self._try_action(node, action, step_count, checkpoint)
            if other_successor != successor and not (other_successor.ending == successor.ending != 0):
                raise _make_time_dependence_error("what an action does")
            if step_count == 1 and successor.ending & SUCCESS:
                decay = round((first_reward - reward) * node.max_steps, 9)
            if not math.isclose(reward, first_reward - decay * step_count / node.max_steps, abs_tol=1e-8):
                raise _make_time_dependence_error("a reward")
        return successor, round(first_reward + decay / node.max_steps, 12) if decay else first_reward, decay

    def _expand_node(self, node: Node) -> Edges:
        checkpoint = self._load_snapshot(node.snapshot)
        clock = SymbolicStepCount(self._host.env.max_steps)
        successors, rewards, step_cost = [], [], 0
        for action in self._actions:
            decay = 0.0
            try:
                successor, reward = self._try_action(node, action, clock, checkpoint)
            except (StepCountAccessError, TypeError):  # NumPy turns the first into the second
                successor, reward, decay = self._try_at_every_step(node, action, checkpoint)
                step_cost += node.max_steps
            if successor.ending & SUCCESS:
                self._check_decay(decay, node.max_steps)
            step_cost += 1 if successor.snapshot == node.snapshot else _SNAPSHOT_COST
            successors.append(self._intern_node(successor))
            rewards.append(reward)
        if checkpoint.has_drawn():
            raise StochasticStepError
        return Edges(successors, rewards, step_cost)

    def _check_decay(self, decay: float, max_steps: int) -> None:
        if self.win_decay is None:
            self.win_decay = decay
        if max_steps > 1 and not math.isclose(decay, self.win_decay, abs_tol=1e-8):
            raise _make_time_dependence_error("the difference between its wins")

    def get_edges(self, index: int) -> Edges:
        """Return the edges of node `index`. After an UnsupportedError, discard this explorer."""
        if (edges := self._edges.get(index)) is None:
            try:
                edges = self._expand_node(self.nodes[index])
            except ViewAccessError:
                self._set_host(self._make_host(), skip_view=False)
                edges = self._expand_node(self.nodes[index])
            self._edges[index] = edges
        return edges

    def check_last_step(self, index: int) -> None:
        """Raise UnsupportedError unless each action pays the same as the last step before the limit."""
        if index in self._last_step_checked:
            return
        node, edges = self.nodes[index], self.get_edges(index)
        for action, expected in enumerate(edges.rewards):
            won = self.nodes[edges.successors[action]].ending & SUCCESS
            try:
                checkpoint = self._load_snapshot(node.snapshot)
                last, reward = self._try_action(node, action, node.max_steps - 1, checkpoint, serialize=False)
            except ViewAccessError:
                self._set_host(self._make_host(), skip_view=False)
                return self.check_last_step(index)
            expected -= (self.win_decay or 0.0) if won else 0.0
            if last.ending & SUCCESS != won or not math.isclose(reward, expected, abs_tol=1e-8):
                raise _make_time_dependence_error("the last step's reward")
        self._last_step_checked.add(index)
