"""The `World` of the compiled MiniGrid engine, with its scorer and verifier."""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from fairgrid.errors import CheckError, InputError, reject_unknown_options
from fairgrid.files import convert_to_type
from fairgrid.worlds import base
from fairgrid.worlds.grid import features, packing, rendering, rules, shifts
from fairgrid.worlds.grid.egocentric import EgocentricCamera
from fairgrid.worlds.grid.narrator import GridNarrator
from fairgrid.worlds.grid.questions import GridQuestions
from fairgrid.worlds.grid.rendering import FittedScene, fit_scene, fit_tile_size
from fairgrid.worlds.grid.schema import BABYAI_VERBS, MISSION, V1_IMPLIES, Side, Verb, ViewSize
from fairgrid.worlds.grid.solver import make_solver
from fairgrid.worlds.packed import encode_node_key
from fairgrid.worlds.tiles import validate_tile_size

_ActionName = Literal["left", "right", "forward", "pickup", "drop", "toggle", "done"]


class GridConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The stored configuration of a `GridWorld`."""

    protocol: str
    schema: Literal["minigrid-semantic-state-v1", "minigrid-semantic-state-v2", "minigrid-mission-state-v1"]
    width: Side
    height: Side
    view_size: ViewSize
    tile_size: int
    actions: Annotated[list[_ActionName], msgspec.Meta(min_length=1)]
    milestones: list[Literal["key", "door", "goal", "target", "mission"]]
    doorkey_strata: bool  # whether tasks record, and are balanced by, DoorKey's wall and door
    verbs: list[Verb] = []  # of the clauses that its missions may have
    mixed_sizes: bool = False  # whether boards may be smaller than `width` and `height`
    shifts: bool = False  # whether this is a `ShiftWorld`


_ACTION_KEYS = ("left", "right", "up", "tab", "left shift", "space", "return")
KEYBOARD = base.Keyboard(dict(zip(_ACTION_KEYS, rules.ACTION_NAMES, strict=True)))


@functools.cache
def _encode_pose(direction: int, x: int, y: int) -> bytes:
    return b'{"agent_dir":%d,"agent_pos":[%d,%d]' % (direction, x, y)  # the first keys in sorted order


class GridWorld(base.World):
    """MiniGrid and BabyAI tasks on the compiled engine."""

    kind = "minigrid"
    observations = ("rgb", "view", "grid", "text", "egocentric")

    egocentric: EgocentricCamera

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        parsed = convert_to_type(self.config, GridConfig, "not a MiniGrid world")
        self.protocol, self.schema = parsed.protocol, parsed.schema
        self.width, self.height, self.view_size = parsed.width, parsed.height, parsed.view_size
        self.size = self.width, self.height
        self.verbs, self.mixed_sizes = tuple(parsed.verbs), parsed.mixed_sizes
        if (self.schema == MISSION) != bool(self.verbs) or (self.mixed_sizes and not self.verbs):
            raise InputError(
                f"not a MiniGrid world: schema {MISSION} requires verbs, and no other allows verbs or "
                f"mixed_sizes; got {self.schema}, verbs={parsed.verbs}, mixed_sizes={self.mixed_sizes}"
            )
        self.tile_size = validate_tile_size(parsed.tile_size)
        self.actions = tuple(name for name in rules.ACTION_NAMES if name in parsed.actions)
        self.spec = base.WorldSpec(
            cheapest_observation="view",
            keyboard=KEYBOARD,
            native_actions=tuple(map(rules.ACTION_NAMES.index, self.actions)),
            milestones=tuple(parsed.milestones),
        )
        self.scorer, self.verifier = GridScorer(self), GridVerifier(self)
        self.narrator = GridNarrator(self.actions, self.spec.native_actions, self.verbs)
        self.questions = GridQuestions(self.actions, self.verbs)
        self.solver = make_solver(self.spec.native_actions, self.verbs, self.size)
        self.egocentric = EgocentricCamera(self.pack, self.width, self.height, self.view_size)
        self.columns = features.make_columns(parsed.schema, parsed.doorkey_strata)

    def pack(self, state: base.State) -> packing.PackedState:
        """Convert `state` to arrays padded to this world's size. Raises InputError if it does not fit."""
        packed, size = packing.pack_state(state), packing.get_size(state)
        actual = state["schema"], *size, state.get("view_size", V1_IMPLIES["view_size"])
        expected = self.schema, *self.size, self.view_size
        fits = self.mixed_sizes and size[0] <= self.width and size[1] <= self.height
        if actual != expected and not (fits and actual[::3] == expected[::3]):
            format_layout = "{} with a {}x{} board and a view of {}".format
            raise InputError(f"state must be {format_layout(*expected)}, got {format_layout(*actual)}")
        for clause in state.get("clauses", ()):
            if clause["verb"] not in self.verbs:
                raise InputError(f"a clause's verb must be one of {self.verbs}, got {clause['verb']!r}")
        return packing.PackedState(packed.head, packing.resize_board(packed.board, size, self.size))

    def validate_state(self, state: base.State) -> None:
        self.pack(state)

    def encode_state(self, state: base.State) -> bytes:
        return msgspec.json.encode(state, order="sorted")  # differs from `json` only on floats

    def split_poses(self, snapshot: base.SimulatorSnapshot) -> tuple[list[bytes], list[Hashable]]:
        """See `PoseSplitter`."""
        heads, boards, templates = snapshot.columns
        poses = heads[:, [rules.DIRECTION, rules.X, rules.Y]].T.tolist()
        held = heads[:, [rules.HELD, rules.HELD_HIDDEN]].T.tolist()
        # Adjacent states often have equal boards. They share one `bytes`, which is then hashed only once.
        is_new = np.ones(len(boards), bool)
        is_new[1:] = (boards[1:] != boards[:-1]).any(axis=1)
        board_bytes = boards[is_new].view(f"V{boards.shape[1]}").ravel().astype(object)[is_new.cumsum() - 1]
        keys = zip(map(id, templates), board_bytes.tolist(), *held, strict=True)
        return list(map(_encode_pose, *poses)), list(keys)

    def get_similarity_key(self, state: base.State, level: base.SimilarityLevel) -> bytes:
        if level == "scene":
            return self.encode_state({key: state[key] for key in ("grid", "agent_pos")})
        return features.get_similarity_key(state, level)

    def get_node_key(self, state: base.State) -> bytes:
        return encode_node_key(*self.pack(state), rules.STEP_COUNT)

    def get_outcome(self, state: base.State) -> int:
        return packing.get_outcome(state)

    def fit_scene(self, state: base.State) -> FittedScene:
        """Return the tile ids of `state`, fitted to this world's frame."""
        scene = rendering.compose_scene(*self.pack(state), *self.size)
        return fit_scene(scene, packing.get_size(state), self.tile_size)

    def draw(self, state: base.State) -> np.ndarray:
        scene, tile_size = self.fit_scene(state)
        return rendering.get_tile_sheet(tile_size).render(scene)

    def encode_png(self, state: base.State) -> bytes:
        scene, tile_size = self.fit_scene(state)
        return rendering.get_tile_sheet(tile_size).encode_png(scene)

    def render_native(self, env: Any) -> np.ndarray:
        """Render a Farama `env` with MiniGrid's wrapper, padded to this world's frame size."""
        from fairgrid.worlds.grid.native import render_with_wrapper

        image = render_with_wrapper(env, fit_tile_size((env.width, env.height), self.size, self.tile_size))
        frame = np.zeros((self.height * self.tile_size, self.width * self.tile_size, 3), np.uint8)
        frame[: image.shape[0], : image.shape[1]] = image
        return frame

    def make_simulator(
        self,
        tasks: Sequence[base.State],
        slot_count: int,
        observation: str,
        copy: bool = True,
        **options: Any,
    ) -> base.Simulator:
        from fairgrid.worlds.grid.simulator import GridSimulator

        default_tile_size = self.egocentric.tile_size if observation == "egocentric" else self.tile_size
        tile_size = validate_tile_size(options.pop("tile_size", default_tile_size))
        reject_unknown_options(options, ["tile_size"])
        return GridSimulator(self, tasks, slot_count, observation, copy, tile_size)

    def restore_native(self, state: base.State) -> Any:
        from fairgrid.worlds.grid.native import restore_env

        return restore_env(state, fit_tile_size(packing.get_size(state), self.size, self.tile_size))


class GridScorer(base.Scorer):
    """Reports which of the world's milestones (key, door, success) a state satisfies."""

    world: GridWorld

    def get_milestones(self, state: base.State) -> tuple[str, ...]:
        return tuple(name for name in self.world.spec.milestones if features.has_milestone(name, state))


class GridVerifier(base.Verifier):
    """Checks states, frames and solutions against Farama's MiniGrid."""

    world: GridWorld
    check_descriptions = MappingProxyType(
        {
            "fresh": "each state restores in Farama's env, and MiniGrid drew the tiles in this run",
            "native": "each state restores in Farama's env, and MiniGrid's wrapper drew each frame",
        }
    )

    def certify(
        self, state: base.State, solution: Sequence[int] | None, level: base.VerificationLevel
    ) -> str:
        from fairgrid.worlds.grid import native

        world = self.world
        env = native.restore_env(state, world.tile_size, shared_spaces=True)
        if native.capture_with_template(env, state) != state:
            raise CheckError("the state differs after a round trip through MiniGrid")
        if level == "native":
            digest = hashlib.sha256(world.render_native(env).data).hexdigest()
        else:
            get_sheet = rendering.get_tile_sheet if level == "cached" else rendering.get_uncached_tile_sheet
            scene, tile_size = world.fit_scene(state)
            digest = get_sheet(tile_size).compute_sha256(scene)
        if solution is not None:  # last, because the replay mutates `env`
            native.replay_solution(env, [world.spec.native_actions[action] for action in solution])
        return digest


class ShiftWorld(GridWorld):
    """DoorKey tasks that each differ from a base task in one factor, and share its split group."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.scorer = ShiftScorer(self)
        self.columns = dataclasses.replace(
            self.columns,
            metadata_type=shifts.ShiftMetadata,
            get_metadata=shifts.get_shift_metadata,
            get_features=shifts.extract_shift_features,
            strata=("factor",),
            factors=shifts.FACTORS,
        )

    def get_similarity_key(self, state: base.State, level: base.SimilarityLevel) -> bytes:
        return super().get_similarity_key(shifts.invert_shift(state)[1] if level == "group" else state, level)


class ShiftScorer(GridScorer):
    """Does not count a distractor key as the "key" milestone."""

    def get_milestones(self, state: base.State) -> tuple[str, ...]:
        return super().get_milestones(state | {"carrying": None} if shifts.has_distractor(state) else state)


def load_world(config: Mapping[str, Any]) -> GridWorld:
    """Return the world for a stored `config`."""
    return ShiftWorld(config) if config.get("shifts") else GridWorld(config)


def format_protocol_name(env_id: str, max_steps: int | None) -> str:
    """Return the protocol name for `env_id`. `max_steps` is None if it varies by task."""
    name = env_id.lower().removesuffix("-v0").removeprefix("minigrid-")
    return f"minigrid-{name}-v1" if max_steps is None else f"minigrid-{name}-h{max_steps}-v1"


def infer_world(state: base.State, **overrides: Any) -> GridWorld:
    """Return a world that accepts `state`. `overrides` replace fields of the inferred `GridConfig`."""
    parsed = packing.parse_state(state)
    defaults = {
        "protocol": format_protocol_name(parsed.env_id, parsed.max_steps),
        "schema": parsed.schema,
        "width": parsed.width,
        "height": parsed.height,
        "view_size": (V1_IMPLIES | state)["view_size"],
        "tile_size": rendering.get_default_tile_size(parsed.width, parsed.height),
        "actions": list(rules.ACTION_NAMES[: rules.DONE]),
        "milestones": ["goal"],
        "doorkey_strata": False,
    }
    if parsed.schema == MISSION:
        verb = state["clauses"][0]["verb"]
        defaults |= {
            "actions": list(rules.ACTION_NAMES[: rules.DONE + (verb == "stop_beside")]),
            "milestones": ["mission"],
            "verbs": list(BABYAI_VERBS) if verb in BABYAI_VERBS else [verb],
        }
    return GridWorld(defaults | overrides)
