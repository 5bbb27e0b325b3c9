"""The `World` of RoboCourier, with its dataset columns, probe questions, solver, scorer and verifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from fairgrid.errors import CheckError, InputError, LimitError, reject_unknown_options
from fairgrid.files import convert_to_type
from fairgrid.worlds.base import (
    TRUNCATED,
    Keyboard,
    Scorer,
    SimilarityLevel,
    Simulator,
    State,
    VerificationLevel,
    Verifier,
    World,
    WorldSpec,
    encode_canonical_json,
)
from fairgrid.worlds.columns import Columns
from fairgrid.worlds.courier import rendering, rules, schema, search
from fairgrid.worlds.courier.narrator import MISSION, CourierNarrator
from fairgrid.worlds.packed import encode_node_key
from fairgrid.worlds.questions import Question, Questions, make_direction_questions, make_yes_no_question
from fairgrid.worlds.solver import Graph, Solver
from fairgrid.worlds.tiles import TileSheet, validate_tile_size

MAX_IMAGE_WIDTH = 8192
_KEYBOARD = Keyboard({"up": "up", "down": "down", "left": "left", "right": "right", "space": "stay"})


class _CourierConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of the world's config in a suite's manifest."""

    protocol: str
    tile_size: int
    arguments: dict[str, Any]


class CourierMetadata(msgspec.Struct):
    """The metadata columns of a task."""

    needs_charge: bool  # whether the battery would run out on the direct route, were there no charger


class CourierFeatures(msgspec.Struct):
    """The feature columns of a dataset row."""

    mission: str
    agent_position: list[int]
    pickup_position: list[int]
    dropoff_position: list[int]
    charger_position: list[int]
    has_package: bool
    battery: int


def _compute_distance(start: Sequence[int], end: Sequence[int]) -> int:
    return abs(start[0] - end[0]) + abs(start[1] - end[1])


def _compute_metadata(state: State) -> dict[str, Any]:
    via = state["robot" if state["has_package"] else "pickup"]
    route_length = _compute_distance(state["robot"], via) + _compute_distance(via, state["dropoff"])
    return {"needs_charge": route_length >= state["battery"]}


def _compute_features(state: State) -> dict[str, Any]:
    return {
        "mission": MISSION,
        "agent_position": list(state["robot"]),
        **{f"{entity}_position": list(state[entity]) for entity in schema.ENTITIES[1:]},
        "has_package": state["has_package"],
        "battery": state["battery"],
    }


class CourierQuestions(Questions):
    """The probe questions about directions and the effects of actions."""

    names = ("where", "effect")
    variants = ("mirrored",)  # no recoloring, because the instructions identify objects by color

    def generate(self, name: str, state: State) -> list[Question]:
        if name == "where":
            positions = {"dropoff": state["dropoff"], "charger": state["charger"]}
            if not state["has_package"]:
                positions["package"] = state["pickup"]
            return [
                question
                for entity, position in positions.items()
                for question in make_direction_questions(entity, position, state["robot"])
            ]
        (x, y), last = state["robot"], state["grid_size"] - 1
        can_move = {"up": y > 0, "down": y < last, "left": x > 0, "right": x < last}
        return [
            make_yes_no_question(f"Would the action {action} move you to another cell?", answer)
            for action, answer in can_move.items()
        ]

    def make_variant(self, variant: str, state: State, seed: int) -> State:
        last = state["grid_size"] - 1
        return state | {entity: [last - state[entity][0], state[entity][1]] for entity in schema.ENTITIES}


class CourierSolver(Solver):
    """Exact search, on validated states."""

    def __init__(self, world: "CourierWorld") -> None:
        self._world = world

    def solve(self, state: State) -> list[int] | None:
        self._world.validate_state(state)
        return search.find_shortest_delivery(state)

    def build_graph(self, states: Sequence[State], max_nodes: int | None = None) -> Graph:
        for state in states:
            self._world.validate_state(state)
        return search.build_state_graph(states, len(self._world.actions), self._world.reward_table)


class CourierWorld(World):
    """RoboCourier with one set of arguments."""

    kind = "robocourier"
    observations = ("vector", "rgb", "text")
    columns = Columns(
        schema.CourierState,
        CourierMetadata,
        _compute_metadata,
        CourierFeatures,
        _compute_features,
        strata=("needs_charge",),
    )
    questions = CourierQuestions()

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        parsed = convert_to_type(self.config, _CourierConfig, "not a RoboCourier world")
        self.protocol = parsed.protocol
        self.arguments = arguments = schema.parse_arguments(parsed.arguments)
        self.actions = rules.ACTION_NAMES[: rules.STAY + arguments.use_stay]
        self.spec = WorldSpec(
            cheapest_observation="vector",
            keyboard=_KEYBOARD,
            limits={"battery": (0, 1)},
            milestones=("package", "delivery"),
            native_actions=tuple(range(len(self.actions))),
        )
        self.scorer, self.verifier = CourierScorer(self), CourierVerifier(self)
        self._reward_arguments = {name: getattr(arguments, name) for name in schema.REWARD_ARGUMENTS}
        self.reward_table = rules.make_reward_table(**self._reward_arguments)
        self.template = schema.make_start_state(arguments, range(4))
        tile_size = self._validate_tile_size(parsed.tile_size)
        self._render_args = tile_size, arguments.grid_size, arguments.battery_max
        self.narrator = CourierNarrator(arguments, self.actions)
        self.solver = CourierSolver(self)

    def _validate_tile_size(self, size: object) -> int:
        size = validate_tile_size(size)
        if size * self.arguments.grid_size > MAX_IMAGE_WIDTH:
            raise LimitError(
                f"tile_size * grid_size must be at most {MAX_IMAGE_WIDTH:,} pixels, got tile_size={size}"
            )
        return size

    def validate_state(self, state: State) -> None:
        schema.validate_state(state)
        for name in schema.WORLD_ARGUMENTS:
            if state[name] != self.template[name]:
                raise InputError(f"{name} must be {self.template[name]} in this world, got {state[name]}")

    def encode_state(self, state: State) -> bytes:
        # Many JSON tools save 10.0 as 10, which must not change a task's id.
        floats = {name: value for name, value in self._reward_arguments.items() if state.get(name) == value}
        return encode_canonical_json(state | floats)

    def get_similarity_key(self, state: State, level: SimilarityLevel) -> bytes:
        """Return the minimum over the eight symmetries. A group or scene includes the robot's cell."""
        last = state["grid_size"] - 1
        entities = schema.ENTITIES if level in ("group", "scene") else schema.ENTITIES[1:]
        axes = zip(*(state[entity] for entity in entities), strict=True)
        # A reflection acts on one axis, and a transposition swaps the two.
        keys = sorted(min(bytes(axis), bytes(last - value for value in axis)) for axis in axes)
        return bytes([last]) + b"".join(keys)

    def get_node_key(self, state: State) -> bytes:
        return encode_node_key(schema.pack_state(state), np.empty(0, np.uint8), rules.STEP_COUNT)

    def get_outcome(self, state: State) -> int:
        return schema.get_untimed_outcome(state) | TRUNCATED * (state["step_count"] >= state["max_steps"])

    def compose_scene(self, state: State) -> np.ndarray:
        """Validate `state` and return its tile ids, as [row, column]."""
        self.validate_state(state)  # the kernel does not check bounds
        return rendering.compose_scenes(schema.pack_state(state)[None], *self._render_args)[0]

    def get_tile_sheet(self) -> TileSheet:
        """Return the tiles that `compose_scene` indexes."""
        return rendering.get_tile_sheet(*self._render_args)

    def draw(self, state: State) -> np.ndarray:
        return self.get_tile_sheet().render(self.compose_scene(state))

    def encode_png(self, state: State) -> bytes:
        return self.get_tile_sheet().encode_png(self.compose_scene(state))

    def make_simulator(
        self, tasks: Sequence[State], slot_count: int, observation: str, copy: bool = True, **options: Any
    ) -> Simulator:
        from fairgrid.worlds.courier.simulator import CourierSimulator

        hint = ". A suite's rules are frozen: for others use robocourier.make_env, or build with --env-args"
        reject_unknown_options(options, ["tile_size"], hint)
        tile_size = self._validate_tile_size(options.get("tile_size", self._render_args[0]))
        return CourierSimulator(self, tasks, slot_count, observation, copy, tile_size)


class CourierScorer(Scorer):
    """Reports the package and delivery milestones, and the fraction of battery that remains."""

    def get_lowest_return(self, state: State) -> float:
        steps_left, battery = state["max_steps"] - state["step_count"], state["battery"]
        to_charger = _compute_distance(state["robot"], state["charger"])
        # The worst policy pays for as many steps as it can survive, then runs out of battery.
        steps = steps_left if max(to_charger, 1) < battery else min(steps_left, battery)
        return -state["step_cost"] * steps - state["battery_fail_penalty"] * (battery <= steps_left)

    def get_milestones(self, state: State) -> tuple[str, ...]:
        is_delivered = schema.get_untimed_outcome(state) == rules.DELIVERED
        return self.world.spec.milestones[: state["has_package"] + is_delivered]

    def get_metrics(self, state: State) -> dict[str, float]:
        return {"battery": state["battery"] / state["battery_max"]}


class CourierVerifier(Verifier):
    """Replays a solution under the rules. RoboCourier has no upstream env."""

    world: CourierWorld

    def certify(self, state: State, solution: Sequence[int] | None, level: VerificationLevel) -> str:
        scene = self.world.compose_scene(state)
        if solution is not None:
            actions = np.array(solution, np.int64)
            if not rules.is_solution(
                schema.pack_state(state), state["grid_size"], state["battery_max"], actions
            ):
                raise CheckError(f"solution must end with a delivery, got {actions.tolist()!r:.80}")
        if level == "native":
            return super().certify(state, solution, level)
        return self.world.get_tile_sheet().compute_sha256(scene)


def load_world(config: Mapping[str, Any]) -> CourierWorld:
    """Return the world of a manifest's `config`."""
    return CourierWorld(config)


def make_world(arguments: schema.CourierArguments) -> CourierWorld:
    """Return the world of `arguments`, with the default tile size."""
    size, stay = arguments.grid_size, "-stay" * arguments.use_stay
    return CourierWorld(
        {
            "protocol": f"robocourier-{size}x{size}-b{arguments.battery_max}{stay}-h{arguments.max_steps}-v1",
            "tile_size": rendering.get_default_tile_size(size),
            "arguments": msgspec.structs.asdict(arguments),
        }
    )


def infer_world(state: State) -> CourierWorld:
    """Validate `state` and return the world of the arguments that it includes."""
    schema.validate_state(state)
    arguments = {name: state[name] for name in (*schema.WORLD_ARGUMENTS, "max_steps")}
    return make_world(schema.parse_arguments(arguments))
