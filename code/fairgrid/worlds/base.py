"""The interfaces that every world implements. Code outside `worlds/` depends only on these."""

from __future__ import annotations

import hashlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from fairgrid.errors import UnsupportedError

if TYPE_CHECKING:
    import gymnasium

    from fairgrid.worlds.columns import Columns
    from fairgrid.worlds.narrator import Narrator
    from fairgrid.worlds.questions import Questions
    from fairgrid.worlds.solver import Solver

State = dict[str, Any]
"""The complete state of an episode as JSON data. It always has `schema`, `max_steps` and `step_count`."""

EnvLike = str | Callable[..., Any]
"""An env id, "FILE.py:NAME", "MODULE:NAME", an env class, or a function that returns an env."""

SuccessRule = Literal["goal", "mission", "reward"]  # which terminated episodes of a hosted world are wins
SimilarityLevel = Literal["group", "scene", "board", "layout"]
# What verification may reuse: images cached on disk, results of this process, or only upstream code.
VerificationLevel = Literal["cached", "fresh", "native"]

# An outcome is a bitmask of these flags, and 0 while the episode is in progress.
TERMINATED, TRUNCATED, SUCCESS = 1, 2, 4
SINGLE_SLOT = np.zeros(1, np.int64)  # the `slots` argument for a simulator with one slot


def encode_canonical_json(value: Any) -> bytes:
    """Encode `value` as compact JSON with sorted keys, the form that task ids are hashed over."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def encode_png(frame: np.ndarray) -> bytes:
    """Encode a uint8 [height, width, 3] array as a PNG file."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


class Keyboard(NamedTuple):
    """The key bindings of `fairgrid play`."""

    keys: Mapping[str, str]  # pygame key names, joined by "+" when held together -> action
    frames_per_second: float | None = None  # if set, play advances in real time at this rate


class Camera(Protocol):
    """Renders the agent's partial (egocentric) view of a state."""

    def observe(self, state: State) -> np.ndarray:
        """Return the "view" observation of `state`."""

    def draw(self, state: State) -> np.ndarray:
        """Render the view as a new uint8 [height, width, 3] array."""

    def encode_png(self, state: State) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class WorldSpec:
    """The constants of a world that other packages read.

    Attributes:
        native_actions: The upstream id of each action.
        keyboard: The keys of `fairgrid play`.
        cheapest_observation: The cheapest observation, for callers that step but do not read observations.
        milestones: The names of the stages that precede success, in order.
        limits: The bounds of "reward" and of each metric, where they are known.
        success_means: The definition of success, where it is not completion of the mission.
        is_memory_heavy: Whether an episode needs so much memory that only a few should be open.
        is_runnable: False for a hosted world until the user names its class.
        no_solver_reason: Why `World.solver` is None, for error messages.
    """

    native_actions: tuple[int, ...]
    keyboard: Keyboard
    cheapest_observation: str = "rgb"
    milestones: tuple[str, ...] = ()
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    success_means: str | None = None
    is_memory_heavy: bool = False
    is_runnable: bool = True
    no_solver_reason: str = "its states cannot be enumerated"


class Scorer:
    """Computes a world's milestones, metrics and reward bounds. The defaults suit a world with none."""

    def __init__(self, world: World) -> None:
        self.world = world

    def get_lowest_return(self, state: State) -> float:
        """Return a lower bound on the return from the non-terminal `state`. Override it for step costs."""
        return 0.0

    def get_milestones(self, state: State) -> tuple[str, ...]:
        """Return the entries of `WorldSpec.milestones` that hold in `state`."""
        return ()

    def get_metrics(self, state: State) -> dict[str, float]:
        """Return the world's own metrics for an episode whose final state is `state`."""
        return {}

    def make_legacy_world(self) -> World:
        """Return the world with the rewards of a stored run that records no `World.code_sha256`."""
        return self.world


class Verifier:
    """Checks stored tasks against the world's reference (upstream) implementation.

    Attributes:
        check_descriptions: For each verification level, a description of the upstream check.
    """

    check_descriptions: Mapping[VerificationLevel, str] = {}

    def __init__(self, world: World) -> None:
        self.world = world

    def check_origin(self, state: State, seed: int) -> None:
        """Raise InputError if the user's class is loaded and no longer generates `state` from `seed`."""

    def certify(self, state: State, solution: Sequence[int] | None, level: VerificationLevel) -> str:
        """Verify a task in the reference implementation. The default only hashes its image.

        Args:
            state: The task's initial state.
            solution: Actions that must end in success, or None to skip the replay.
            level: Which cached results the check may reuse.

        Returns:
            The hexadecimal SHA-256 of the pixels of `state`.

        Raises:
            CheckError: The reference implementation behaves differently.
        """
        return hashlib.sha256(self.world.draw(state).data).hexdigest()


class World(ABC):
    """A task family's rules, rendering and solver. It holds no episode, and pickles as its `config`.

    To add a world, subclass `fairgrid.worlds.functional.FunctionalWorld`, which derives most of this
    interface from a transition function.

    An action is an index into `actions`. Index `len(actions)` stands for an invalid reply, which costs a step
    and is as close to a no-op as the rules allow. Methods expect states that pass `validate_state`.

    Attributes:
        kind: The world's key in the registry.
        observations: The supported observation types. The first is the default, and one is "rgb".
        protocol: The versioned name of these rules.
        actions: The action names.
        config: The constructor's argument, as stored in a suite's manifest.
        spec: Constants that other packages read.
        scorer: Computes milestones, metrics and reward bounds.
        verifier: Checks tasks against the reference implementation.
        narrator: Writes the text of prompts.
        columns: The schema of a dataset row.
        solver: Finds shortest solutions and state graphs. None if the states cannot be enumerated.
        questions: Generates the world's own probe questions, if it has any.
        egocentric: Renders the agent's partial view, if the world has one.
    """

    kind: ClassVar[str]
    observations: ClassVar[tuple[str, ...]]
    protocol: str
    actions: tuple[str, ...]
    spec: WorldSpec
    narrator: Narrator
    columns: Columns
    solver: Solver | None = None
    questions: Questions | None = None
    egocentric: Camera | None = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Store `config`, which is untrusted JSON. A subclass raises InputError if it is invalid."""
        self.config = dict(config)
        self.scorer = Scorer(self)
        self.verifier = Verifier(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.config,)

    @cached_property
    def identity(self) -> bytes:
        """Bytes that are equal for worlds with the same `kind` and `config`."""
        return encode_canonical_json([self.kind, self.config])

    @property
    def code_sha256(self) -> str | None:
        """The SHA-256 of the user code that implements this world, or None if there is none.

        Results are comparable only if both this and the suite's digest are equal.
        """
        return None

    @abstractmethod
    def validate_state(self, state: State) -> None:
        """Raise InputError, naming the invalid field, unless `state` is valid in this world."""

    def encode_state(self, state: State) -> bytes:
        """Return `encode_canonical_json(state)`. A world may override it with a faster encoder."""
        return encode_canonical_json(state)

    @abstractmethod
    def get_similarity_key(self, state: State, level: SimilarityLevel) -> bytes:
        """Return a key that is equal for states that count as duplicates at `level`.

        Args:
            state: A task's initial state.
            level: From finest to coarsest: "group"; "scene", the board and the agent's cell regardless of
                mission, direction, step limit and rules; "board", the scene without the agent; or "layout",
                the immovable part of the board. No group or scene is in both the training and the validation
                split.

        Returns:
            Opaque bytes.
        """

    def get_node_key(self, state: State) -> bytes:
        """Return a key of `state` that ignores `step_count`. It may change between fairgrid versions."""
        return self.encode_state(state | {"step_count": 0})

    @abstractmethod
    def get_outcome(self, state: State) -> int:
        """Return the bitmask of TERMINATED, TRUNCATED and SUCCESS for `state`."""

    @abstractmethod
    def draw(self, state: State) -> np.ndarray:
        """Render the `image` of a dataset row. This needs no optional dependency.

        Args:
            state: A state of this world.

        Returns:
            A new uint8 [height, width, 3] array.
        """

    def encode_png(self, state: State) -> bytes:
        """Return the image of `draw` as a PNG file."""
        return encode_png(self.draw(state))

    @abstractmethod
    def make_simulator(
        self, tasks: Sequence[State], slot_count: int, observation: str, copy: bool = True, **options: Any
    ) -> Simulator:
        """Create a batched simulator.

        Args:
            tasks: The initial states that `Simulator.start` indexes. They may be decoded on access.
            slot_count: The number of slots.
            observation: One of `observations`.
            copy: If False, image observations may be read-only views of reused buffers.
            **options: The world's own options, such as `tile_size`.

        Returns:
            A simulator in which no slot has started.

        Raises:
            InputError: An option is unknown or invalid.
        """

    def plan(self, state: State) -> int:
        """Choose an action with a heuristic planner, in a world that has no solver.

        Args:
            state: A non-terminal state.

        Returns:
            An index into `actions`.

        Raises:
            UnsupportedError: The world has no planner.
        """
        raise UnsupportedError(f"{self.protocol} has exact values; use the oracle")

    def restore_native(self, state: State) -> Any:
        """Create the upstream project's env in a given state.

        Args:
            state: A state of this world.

        Returns:
            The env, ready to step.

        Raises:
            UnsupportedError: The world has no upstream env.
        """
        raise UnsupportedError(f"{self.protocol} has no upstream env")


@dataclass(frozen=True)
class SimulatorSnapshot:
    """A batch of episode states in a simulator's internal format, indexed by an array of row indexes.

    Any simulator of the same world can load it. The format is not stable, so store `State` values instead.
    """

    world_identity: bytes  # `World.identity`
    columns: tuple[np.ndarray, ...]  # each has one row per episode

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, indexes: np.ndarray) -> SimulatorSnapshot:
        columns = tuple(column.take(indexes, axis=0) for column in self.columns)
        return SimulatorSnapshot(self.world_identity, columns)


class TiledImages(NamedTuple):
    """A batch of images, stored as indexes into a table of square tiles."""

    scenes: np.ndarray  # [image, row, column]: an index into `tiles`
    tiles: np.ndarray  # uint8 [tile, size, size, 3]


class Simulator(ABC):
    """A batch of episodes, one per slot. Pickling and deep-copying preserve the episodes.

    The envs in `play/` select tasks, validate actions, and never step a slot whose episode has ended.
    Observations have the slot as their first axis (text is a tuple). They never change while referenced; with
    `copy=False`, images are read-only.
    """

    world: World
    space: gymnasium.Space[Any]  # of one slot's observation

    @abstractmethod
    def start(self, slots: np.ndarray, tasks: np.ndarray) -> None:
        """Reset slot `slots[i]` to the initial state of task `tasks[i]`. Both arrays are int64."""

    @abstractmethod
    def set_state(self, slot: int, state: State) -> None:
        """Set the state of `slot`. If `state` is invalid, raise InputError and leave the slot unchanged."""

    @abstractmethod
    def get_state(self, slot: int, copy: bool = True) -> State:
        """Return the state of `slot`. With `copy=False` it may share objects, so do not modify it."""

    def save_snapshot(self, slots: np.ndarray) -> SimulatorSnapshot:
        """Return a copy of the episodes in `slots` (int64)."""
        states = np.fromiter(map(self.get_state, slots.tolist()), object)
        return SimulatorSnapshot(self.world.identity, (states,))

    def load_snapshot(self, slots: np.ndarray, snapshot: SimulatorSnapshot) -> None:
        """Restore `snapshot[i]` into slot `slots[i]`. Its world must have the same `identity`."""
        for slot, state in zip(slots.tolist(), snapshot.columns[0], strict=True):
            self.set_state(slot, state)

    @abstractmethod
    def observe(self) -> Any:
        """Return the observations of all slots."""

    @abstractmethod
    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        """Advance the active slots by one step.

        Args:
            actions: The int64 action of each slot.
            active: A boolean mask of the slots to advance.
            rewards: Receives the float64 reward of each slot, or 0 if it is inactive.
            outcomes: Receives the uint8 outcome of each slot, or 0 if it is inactive.
            out: An optional C-contiguous array that receives the observations.

        Returns:
            The observations of all slots.
        """

    def step_one(self, action: int) -> tuple[Any, float, int]:
        """Step a simulator with one slot, and return the observation, the reward and the outcome."""
        rewards, outcomes = np.empty(1), np.empty(1, np.uint8)
        observations = self.step(np.array([action], np.int64), np.ones(1, bool), rewards, outcomes)
        return observations[0], float(rewards[0]), int(outcomes[0])

    def disable_observations(self) -> None:  # noqa: B027
        """Declare that the caller never reads observations, so that `observe` and steps may omit them."""

    def get_node_key(self, slot: int) -> bytes:
        """Return `World.get_node_key` of the state of `slot`."""
        return self.world.get_node_key(self.get_state(slot))

    def get_node_keys(
        self, snapshot: SimulatorSnapshot, unpadded: bool = False
    ) -> tuple[list[bytes], np.ndarray]:
        """Compute the node keys of a snapshot.

        Args:
            snapshot: A result of `save_snapshot`.
            unpadded: Whether each key must equal the one from `infer_world(state)`, which pads no board.

        Returns:
            The node key and the step count of each row.
        """
        states = snapshot.columns[0]
        return list(map(self.world.get_node_key, states)), np.array([state["step_count"] for state in states])

    def render(self, slot: int) -> np.ndarray:
        """Return the RGB image of `slot` for a person or a vision model, whatever the observation type."""
        return self.world.draw(self.get_state(slot))

    def encode_png(self, slot: int) -> bytes:
        """Return the image of `render` as a PNG file."""
        return self.world.encode_png(self.get_state(slot))


@runtime_checkable
class TileRenderer(Protocol):
    """A simulator whose images consist of square tiles."""

    def get_tiled_observations(self) -> TiledImages | None:
        """Return the image observations as tile indexes, or None if the slots differ in tile size."""

    def get_tiled_frame(self, slot: int) -> TiledImages:
        """Return the image of `Simulator.render` as tile indexes, in a batch of one."""


@runtime_checkable
class ContinuousControl(Protocol):
    """A simulator whose `step_one` also takes a continuous action from the space `controls`."""

    controls: gymnasium.spaces.Box


def start_task(simulator: Simulator, task: int) -> None:
    """Start the task with index `task` in a simulator of one slot."""
    simulator.start(SINGLE_SLOT, np.array([task], np.int64))


def store_observations(observations: Any, out: np.ndarray | None) -> Any:
    """Return `observations`, copied into `out` if that is given."""
    if out is None:
        return observations
    out[...] = observations
    return out


class Source(ABC):
    """Generates initial states from seeds. It is sent to worker processes, so it must support cloudpickle."""

    world: World
    upstream: tuple[str, ...] = ()  # the distributions whose versions a build records
    hosting_notice: str = ""  # for a hosted world, the limitations that a build prints

    @abstractmethod
    def generate(self, seed: int) -> State:
        """Return the initial state for `seed`, independently of the process and of earlier calls.

        Raises:
            ProtocolMismatchError: The state does not fit the current `world`.
            GenerationAbandonedError: The generator did not finish.
        """

    def cross_check(self, seed: int, state: State, solution: Sequence[int] | None, thorough: bool) -> None:  # noqa: B027
        """Compare `world` with the upstream env, directly after `generate(seed)`.

        Args:
            seed: The seed of `state`.
            state: The generated state.
            solution: Actions that must end in success, if any are known.
            thorough: Whether to compare random rollouts too. It is set for a sample of the tasks.

        Raises:
            UnsupportedError: The upstream env behaves differently.
        """


class PairedSource(Source):
    """A source that shifts the tasks of a base suite, and keeps their split.

    Attributes:
        settings: The normalized env arguments. Sources with equal settings generate equal states.
        validation_seed_count: Lower seeds give validation tasks, and all others give training tasks.
        seeds_per_base_task: The number of consecutive validation seeds that share a base task.
    """

    settings: Any
    validation_seed_count: int
    seeds_per_base_task: int


class ProtocolMismatchError(Exception):
    """A seed does not fit the config inferred from earlier seeds. The build restarts with `source`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.source = source


class GenerationAbandonedError(Exception):
    """`Source.generate` did not finish for a seed. The build records the seed and skips it."""
