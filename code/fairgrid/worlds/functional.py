"""A base class that derives a complete world from a pure transition function over JSON states."""

import inspect
import random
import string
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from gymnasium import spaces

from fairgrid.errors import CheckError, InputError, LimitError, reject_unknown_options
from fairgrid.files import convert_to_type
from fairgrid.worlds import base
from fairgrid.worlds.base import SUCCESS, TRUNCATED, State
from fairgrid.worlds.columns import Columns
from fairgrid.worlds.narrator import Narrator
from fairgrid.worlds.solver import Graph, Solver

MAX_NODES = 1_000_000
MAX_TEXT_LENGTH = 4096


class _CommonState(msgspec.Struct, forbid_unknown_fields=True):
    schema: str
    max_steps: Annotated[int, msgspec.Meta(ge=1)]
    step_count: Annotated[int, msgspec.Meta(ge=0)]


class _Features(msgspec.Struct):
    description: str


class FunctionalWorld(base.World):
    """A deterministic world, defined by five methods that neither modify a state nor read `step_count`.

    It provides the simulator, a breadth-first solver, the narrator, the dataset columns and the source.
    Pass the subclass to `fairgrid.worlds.registry.register_world`.

    Attributes:
        kind: The name that `build_suite` takes as `env`.
        version: Increment it when the rules or the images change, so that older suites are rejected.
        state_fields: The JSON type of each of the world's own fields, which states are validated against.
        actions: The action names.
        instructions: The rules, as prompts state them.
        mission: The goal, as prompts state it.
        max_steps: The default step limit.
        min_reward: A lower bound, at most 0, on the reward of a step. An invalid reply receives it.
    """

    observations = ("rgb", "text")
    version: ClassVar[int] = 1
    state_fields: ClassVar[Mapping[str, Any]]  # not a Struct, which cloudpickle cannot send to workers
    instructions: ClassVar[str]
    mission: ClassVar[str]
    max_steps: ClassVar[int]
    min_reward: ClassVar[float] = 0.0

    @abstractmethod
    def generate_state(self, rng: random.Random) -> State:
        """Sample an initial state. Further parameters receive `env_args`.

        Args:
            rng: The only source of randomness, seeded by the task's seed.

        Returns:
            The world's own fields of the state.
        """

    @abstractmethod
    def compute_transition(self, state: State, action: int) -> tuple[State, float]:
        """Compute one step.

        Args:
            state: A non-terminal state, which must not be modified.
            action: An index into `actions`.

        Returns:
            The fields that the action changes, and the reward.
        """

    @abstractmethod
    def get_termination(self, state: State) -> int:
        """Test whether the episode has ended.

        Args:
            state: Any state.

        Returns:
            `TERMINATED | SUCCESS` for a success, `TERMINATED` for a failure, and otherwise 0.
        """

    @abstractmethod
    def draw(self, state: State) -> np.ndarray:
        """Render the image observation.

        Args:
            state: Any state.

        Returns:
            A new uint8 [height, width, 3] array, whose shape is the same for all states.
        """

    @abstractmethod
    def describe(self, state: State) -> str:
        """Write the text observation.

        Args:
            state: Any state.

        Returns:
            At most MAX_TEXT_LENGTH printable ASCII characters.
        """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.protocol, self.schema = f"{self.kind}-v{self.version}", f"{self.kind}-state-v{self.version}"
        super().__init__({"protocol": self.protocol})
        if config not in (None, self.config):
            raise InputError(f"the suite's world_config must be {self.config}, got {config}")
        keyboard = base.Keyboard(dict(zip("1234567890", self.actions, strict=False)))
        self.spec = base.WorldSpec(
            native_actions=tuple(range(len(self.actions))), keyboard=keyboard, cheapest_observation="text"
        )
        self.scorer, self.verifier = _Scorer(self), _Verifier(self)
        self.narrator, self.solver = _Narrator(self), _BreadthFirstSolver(self)
        state_type = msgspec.defstruct("State", list(self.state_fields.items()), bases=(_CommonState,))
        self.columns = Columns(state_type, msgspec.Struct, lambda _: {}, _Features, self._get_features)

    def _get_features(self, state: State) -> dict[str, Any]:
        return {"description": self.describe(state)}

    def step_state(self, state: State, action: int) -> tuple[State, float]:
        """Return the next state and the reward. Action `len(actions)` is an invalid reply."""
        changes: State = {}
        reward = self.min_reward
        if action < len(self.actions):  # with `step_count` hidden, the solver's graph cannot disagree
            changes, reward = self.compute_transition(state | {"step_count": 0}, action)
        if not reward >= self.min_reward:
            raise InputError(f"reward must be >= {self.kind}'s min_reward ({self.min_reward}), got {reward}")
        return state | changes | {"step_count": state["step_count"] + 1}, float(reward)

    def validate_state(self, state: State) -> None:
        parsed = convert_to_type(state, self.columns.state_type, f"not a state of {self.kind}")
        if parsed.schema != self.schema:
            raise InputError(f"schema must be {self.schema!r}, got {parsed.schema!r}")
        if parsed.step_count > parsed.max_steps:
            raise InputError(f"step_count must be <= max_steps ({parsed.max_steps}), got {parsed.step_count}")

    def get_similarity_key(self, state: State, level: base.SimilarityLevel) -> bytes:
        """Decide which states count as duplicates: by default only equal ones, and all have one layout.

        Args:
            state: An initial state.
            level: "group", "scene", "board" or "layout", from the finest to the coarsest.

        Returns:
            Bytes that are equal for states that count as the same at `level`.
        """
        return b"" if level == "layout" else self.get_node_key(state | {"max_steps": 0})

    def get_outcome(self, state: State) -> int:
        return self.get_termination(state) | TRUNCATED * (state["step_count"] >= state["max_steps"])

    def make_simulator(
        self, tasks: Sequence[State], slot_count: int, observation: str, copy: bool = True, **options: Any
    ) -> base.Simulator:
        reject_unknown_options(options, [], "none")
        return _Simulator(self, tasks, slot_count, observation)

    def make_source(self, arguments: Mapping[str, Any], max_steps: int | None) -> base.Source:
        """Return the source that passes `arguments` to `generate_state`."""
        try:
            inspect.signature(self.generate_state).bind(None, **arguments)
        except TypeError as error:
            raise InputError(f"env_args do not fit {type(self).__name__}.generate_state: {error}") from error
        return _Source(self, arguments, max_steps or self.max_steps)


class _Source(base.Source):
    world: FunctionalWorld

    def __init__(self, world: FunctionalWorld, arguments: Mapping[str, Any], max_steps: int) -> None:
        self.world, self._arguments = world, arguments
        self._common_fields = {"schema": world.schema, "max_steps": max_steps, "step_count": 0}

    def generate(self, seed: int) -> State:
        return self.world.generate_state(random.Random(seed), **self._arguments) | self._common_fields


class _Scorer(base.Scorer):
    world: FunctionalWorld

    def get_lowest_return(self, state: State) -> float:
        return self.world.min_reward * (state["max_steps"] - state["step_count"])


class _Verifier(base.Verifier):
    world: FunctionalWorld

    def certify(self, state: State, solution: Sequence[int] | None, level: base.VerificationLevel) -> str:
        final_state = state
        for action in solution or ():
            if self.world.get_outcome(final_state):
                raise CheckError("the episode ends before the solution's last action")
            final_state, _ = self.world.step_state(final_state, action)
        if solution is not None and not self.world.get_outcome(final_state) & SUCCESS:
            raise CheckError("the solution does not end in success")
        return super().certify(state, solution, level)


class _Narrator(Narrator):
    renders_lazily = True

    def __init__(self, world: FunctionalWorld) -> None:
        self._world = world

    def get_instructions(self) -> str:
        return f"{self._world.instructions}\n\nActions: {', '.join(self._world.actions)}"

    def get_status(self, state: State) -> dict[str, str]:
        return {"Mission": self._world.mission}

    def describe_transition(self, before: State, action: int, after: State) -> str:
        if termination := self._world.get_termination(after):
            return "completed the mission" if termination & SUCCESS else "failed the mission"
        return "no visible effect" if self.describe(before) == self.describe(after) else "done"

    def describe(self, state: State) -> str:
        return self._world.describe(state)


class _Simulator(base.Simulator):
    world: FunctionalWorld

    def __init__(self, world: FunctionalWorld, tasks: Sequence[State], size: int, observation: str) -> None:
        self.world, self._tasks, self._is_text = world, tasks, observation == "text"
        self._states: list[State] = [{}] * size  # empty until the slot starts
        self.space = spaces.Text(MAX_TEXT_LENGTH, min_length=0, charset=string.printable)
        if not self._is_text:
            example = tasks[0] if len(tasks) else world.make_source({}, None).generate(0)
            self._blank_image = np.zeros_like(world.draw(example))
            self.space = spaces.Box(0, 255, self._blank_image.shape, np.uint8)

    def start(self, slots: np.ndarray, tasks: np.ndarray) -> None:
        for slot, task in zip(slots.tolist(), tasks.tolist(), strict=True):
            self.set_state(slot, self._tasks[task])

    def set_state(self, slot: int, state: State) -> None:
        self.world.validate_state(state)
        self._states[slot] = deepcopy(state)

    def get_state(self, slot: int, copy: bool = True) -> State:
        return deepcopy(self._states[slot]) if copy else self._states[slot]

    def observe(self) -> Any:
        if self._is_text:
            return tuple(self.world.describe(state) if state else "" for state in self._states)
        return np.stack([self.world.draw(state) if state else self._blank_image for state in self._states])

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        rewards[:], outcomes[:] = 0, 0
        for slot in active.nonzero()[0].tolist():
            self._states[slot], rewards[slot] = self.world.step_state(self._states[slot], actions.item(slot))
            outcomes[slot] = self.world.get_outcome(self._states[slot])
        return base.store_observations(self.observe(), out)


class _BreadthFirstSolver(Solver):
    def __init__(self, world: FunctionalWorld) -> None:
        self._world = world

    def _iter_edges(self, nodes: list[State], max_nodes: int) -> Iterator[tuple[int, int, int, float]]:
        """Yield (node, action, successor, reward) breadth-first, appending new states to `nodes`."""
        world = self._world
        indexes = {world.get_node_key(state): node for node, state in enumerate(nodes)}
        for node, state in enumerate(nodes):
            is_terminal = world.get_termination(state)
            for action in range(len(world.actions) + 1):
                next_state, reward = (state, 0.0) if is_terminal else world.step_state(state, action)
                successor = indexes.setdefault(world.get_node_key(next_state), len(nodes))
                if successor == len(nodes):
                    nodes.append(next_state)
                yield node, action, successor, reward
            if len(nodes) > max_nodes:
                raise LimitError(f"more than {max_nodes:,} states of {world.protocol} are reachable")

    def solve(self, state: State) -> list[int] | None:
        self._world.validate_state(state)
        nodes, paths = [state], {0: list[int]()}
        for node, action, successor, _ in self._iter_edges(nodes, MAX_NODES):
            if successor not in paths:
                paths[successor] = [*paths[node], action]
            if self._world.get_termination(nodes[successor]) & SUCCESS:
                return paths[successor]
        return None

    def build_graph(self, states: Sequence[State], max_nodes: int | None = None) -> Graph:
        world, root_indexes, nodes, roots = self._world, dict[bytes, int](), list[State](), []
        for state in states:
            world.validate_state(state)
            roots.append(root_indexes.setdefault(world.get_node_key(state), len(nodes)))
            if roots[-1] == len(nodes):
                nodes.append(state)
        edges = np.fromiter(self._iter_edges(nodes, min(max_nodes or MAX_NODES, MAX_NODES)), (float, 4))
        return Graph(
            roots=np.array(roots, np.int32),
            successor=edges[:, 2].astype(np.int32).reshape(len(nodes), -1),
            reward=edges[:, 3].copy().reshape(len(nodes), -1),
            outcome=np.array(list(map(world.get_termination, nodes)), np.uint8),
            get_state=lambda node, step_count, _: nodes[node] | {"step_count": int(step_count)},
        )
