"""The stored formats of a hosted suite: its world's config and its states."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED, SuccessRule
from fairgrid.worlds.grid.schema import MAX_STEPS, Position, Side, Triple

SCHEMA = "hosted-minigrid-state-v1"
MAX_ACTIONS = 64
MAX_SNAPSHOT_LENGTH = 1_000_000  # characters
MAX_IMAGE_SIDE = 4096

Pixels = Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIDE)]
TileSize = Annotated[int, Meta(ge=1, le=256)]
StepLimit = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
Ending = Literal["won", "lost", "stopped"]  # the last is the class's own truncation, before max_steps
ENDINGS = {None: 0, "won": TERMINATED | SUCCESS, "lost": TERMINATED, "stopped": TRUNCATED}
SharedGenerator = Literal["numpy", "random"]
SHARED_GENERATORS: list[SharedGenerator] = ["numpy", "random"]


class RecordedEpisode(Struct, forbid_unknown_fields=True, array_like=True):
    """An episode that the class played at build time."""

    seed: Annotated[int, Meta(ge=0)]
    actions: Annotated[str, Meta(max_length=4096)]  # one character each, counted from "0"
    digest: str


class HostedConfig(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The `world_config` of a hosted suite's manifest."""

    protocol: str
    env_id: str  # a label; it finds code only among MiniGrid's own ids and classes
    from_minigrid: bool
    arguments: dict[str, Any]
    max_steps: StepLimit | None  # overrides the env's own
    actions: Annotated[
        list[Annotated[str, Meta(pattern=r"^\w{1,64}$")]], Meta(min_length=1, max_length=MAX_ACTIONS)
    ]
    tile_size: TileSize
    board: tuple[Side, Side]  # the largest width and height
    image_size: tuple[Pixels, Pixels] = field(name="picture")  # the largest width and height
    briefing: str = ""  # the class's description of its rules
    # An unset field is not stored. Without `success`, a win is a termination with a positive reward.
    success: Literal[SuccessRule, "inferred"] | UnsetType = UNSET
    step_cost: float | UnsetType = UNSET  # the most that the env itself charges for a turn or a move
    win_reward: float | UnsetType = UNSET  # the constant that a win pays, where there is no goal or mission
    lazy_draws: bool | UnsetType = UNSET  # whether steps draw numbers that never change their result
    wins_at_goal: bool = False  # whatever that step pays; for a world that only has costs
    is_stochastic: bool = field(name="chance", default=False)  # whether a step may draw at random
    shared_generators: list[SharedGenerator] = []  # the global generators that a step may use
    idle_reward: Annotated[float, Meta(le=0)] = 0.0  # of a step that achieves nothing, if that is constant
    # Whether an invalid reply pays `idle_reward`. Set only to replay runs that record no code hash.
    legacy_rewards: bool | UnsetType = UNSET
    # What search supports. A success at step t pays `win_decay` * t / max_steps less.
    search: Literal["nothing", "shortest", "values"] = "nothing"
    win_decay: float = 0.0
    # The behavior that a class must reproduce to play this suite.
    constants: dict[str, str] = {}
    samples: Annotated[list[RecordedEpisode], Meta(max_length=256)] = []

    @property
    def has_constant_invalid_reward(self) -> bool:
        """Whether an invalid reply pays `idle_reward`. MiniGrid's own classes have no step costs."""
        return self.from_minigrid or bool(self.legacy_rewards)


class ImageSchema(Struct, forbid_unknown_fields=True):
    """An RGB image as deduplicated square tiles."""

    width: Pixels
    height: Pixels
    tile_size: TileSize
    tiles: list[str]  # each distinct square of RGB bytes, through bzip2 and base64
    squares: list[Annotated[int, Meta(ge=0)]]  # indexes into `tiles`, row by row


class ObjectName(Struct, forbid_unknown_fields=True):
    """The name of a custom object type."""

    object: Triple
    name: str


class HostedState(Struct, forbid_unknown_fields=True):
    """The state of a hosted episode."""

    schema: Literal["hosted-minigrid-state-v1"]
    env_id: str
    mission: str
    width: Side
    height: Side
    max_steps: StepLimit
    step_count: Annotated[int, Meta(ge=0)]
    grid: list[list[Triple]]
    agent_pos: Position
    agent_dir: Annotated[int, Meta(ge=0, le=3)]
    carrying: Triple | None
    inventory: list[Triple]  # what else the agent holds
    names: list[ObjectName]  # of the objects whose triples MiniGrid does not have
    ending: Ending | None
    picture: ImageSchema
    hidden: Annotated[str, Meta(max_length=MAX_SNAPSHOT_LENGTH)]  # all attributes, as `snapshot` writes them


class HostedMetadata(Struct):
    """A hosted world adds no metadata keys."""


class HostedFeatures(Struct):
    """The decoded columns of a dataset row."""

    mission: str
    agent_position: list[int]
    agent_direction: str
    holding: str | None
