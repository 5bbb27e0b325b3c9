"""Demonstration rows: one per turn, with its prompt, state and exact values."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.chat_columns import ImageColumn, build_chat_columns, build_chat_schema
from fairgrid.gc_control import disable_gc
from fairgrid.hub.arrow import build_table, get_arrow_type
from fairgrid.oracle.guides import Guide
from fairgrid.oracle.oracle import Oracle, validate_gamma
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.mixture import Mixture, get_member, get_members, list_epoch, require_equal
from fairgrid.suite.store import Suite
from fairgrid.training.demonstrations.teacher import DemonstrationTurn, iter_demonstration_turns
from fairgrid.validation import validate_float, validate_int
from fairgrid.worlds.base import World
from fairgrid.worlds.solver import require_solver

FORMAT_VERSION = 2


class _Episode(NamedTuple):
    """The turns of one episode. The other sequences have an entry for each turn."""

    task_id: str
    rollout: int
    turns: list[DemonstrationTurn]
    replies: list[str]
    images: list[list[bytes]]
    rewards: list[float]
    values: list[np.ndarray]  # the results of `Guide.evaluate_steps`


@dataclass(frozen=True)
class DemonstrationConfig:
    """The parameters that determine the rows. The fields are arguments of `load_demonstrations`."""

    suite: Suite | Mixture
    split: str
    prompting: Prompting
    noise: float
    rollouts: int
    seed: int
    gamma: float
    lazy: bool

    def __post_init__(self) -> None:
        validate_gamma(self.gamma)
        validate_float("noise", self.noise, 0, 1)
        validate_int("rollouts", self.rollouts, start=1)
        validate_int("seed", self.seed)
        if self.rollouts > 1 and not self.noise:
            raise InputError(f"rollouts must be 1 when noise is 0 (all are equal), got {self.rollouts}")
        if not len(self.suite[self.split]):
            raise InputError(f"{self.suite.name} has no {self.split} tasks")
        # Fail on unsupported settings before any output is written.
        _ = self.oracles, self.dialogue, self.repeat_counts
        require_equal(
            "state schema", list(self.oracles), lambda suite: suite.world.columns.state_type.__name__
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def oracles(self) -> dict[Suite, Oracle]:
        return {member: Oracle(member) for member in get_members(self.suite)}

    @cached_property
    def repeat_counts(self) -> Counter[int]:
        """By task index, the factor on `rollouts` that gives the members of a mixture their weights."""
        return Counter(list_epoch(self.suite[self.split]))

    @cached_property
    def dialogue(self) -> Dialogue:
        return Dialogue(self.suite, self.split, prompting=self.prompting)

    @property
    def metadata(self) -> dict[str, Any]:
        world_sha256 = " ".join(filter(None, (member.world.code_sha256 for member in self.oracles)))
        return {
            "format": FORMAT_VERSION,
            "suite": self.suite.name,
            "digest": self.suite.digest,
            **({"world_sha256": world_sha256} if world_sha256 else {}),
            "split": self.split,
            "prompt": self.prompting.version,
            "prompting": self.prompting.to_dict(),
            "tag": self.prompting.tag,
            "gamma": float(self.gamma),
            "noise": float(self.noise),
            "rollouts": int(self.rollouts),
            "seed": int(self.seed),
        }

    @property
    def image_column(self) -> ImageColumn:
        if self.prompting.text_only:
            return None
        return "images" if self.prompting.history or self.prompting.shots else "image"

    @cached_property
    def schema(self) -> pa.Schema:
        names, world = pa.list_(pa.string()), get_members(self.suite)[0].world
        columns = {
            "task_id": pa.string(),
            "rollout": pa.int32(),
            "step": pa.int32(),
            "state": get_arrow_type(world.columns.state_type),
            "action": pa.string(),
            "played": names,
            "optimal_actions": names,
            "distance": pa.int32(),
            "reward": pa.float64(),
            "value": pa.float64(),
            "q_values": pa.struct(dict.fromkeys(world.actions, pa.float64())),
        }
        return build_chat_schema(self.image_column, columns, self.metadata)

    @disable_gc()
    def build_table(self, indexes: Sequence[int]) -> pa.Table:
        """Build the rows of the tasks at `indexes`, omitting tasks whose values cannot be proved."""
        task_ids, tables = self.suite[self.split].task_ids, [self.schema.empty_table()]
        for member, oracle in self.oracles.items():
            member_indexes = [index for index in indexes if get_member(self.suite, task_ids[index]) is member]
            if not require_solver(member.world).always_exact:
                for index in member_indexes:
                    with suppress(LimitError):
                        tables.append(self._build_rows(oracle, [index]))
            elif member_indexes:
                tables.append(self._build_rows(oracle, member_indexes))
        return pa.concat_tables(tables)

    def _build_rows(self, oracle: Oracle, indexes: Sequence[int]) -> pa.Table:
        starts, episodes_by_position = [], {}
        for index in indexes:
            self.dialogue.reset(index=index)
            starts.append(self.dialogue.get_shared_state())
        for position, guide in oracle.iter_guides(starts):
            rollouts = range(self.rollouts * self.repeat_counts[index := indexes[position]])
            episodes_by_position[position] = [
                self._play_episode(oracle, guide, index, each) for each in rollouts
            ]
        episodes = [each for position in range(len(indexes)) for each in episodes_by_position[position]]
        return self._convert_episodes(oracle.world, episodes) if episodes else self.schema.empty_table()

    def _play_episode(self, oracle: Oracle, guide: Guide, index: int, rollout: int) -> _Episode:
        dialogue, rng = self.dialogue, np.random.default_rng([self.seed, index, rollout])
        dialogue.reset(index=index)
        guide.reset()
        turns, image_by_picture_id = [], dict[int, bytes]()  # a revisited state has the same `Picture`
        for turn in iter_demonstration_turns(dialogue, oracle, self.noise, rng, guide):
            if (picture := turn.prompt.picture) and (self.lazy or id(picture) not in image_by_picture_id):
                image_by_picture_id[id(picture)] = self._encode_image(turn, picture)
            turns.append(turn)
        images = [
            [image_by_picture_id.get(id(picture)) or picture.png for picture in turn.prompt.pictures]
            for turn in turns
        ]
        replies = [dialogue.prompter.format_reply(*turn.target_actions) for turn in turns]
        rewards = [
            sum(dialogue.rewards[turn.steps : turn.steps + len(turn.played_actions)]) for turn in turns
        ]
        steps = np.array([turn.steps for turn in turns], np.int64)
        values = [column[steps] for column in guide.evaluate_steps(self.gamma)]
        return _Episode(dialogue.task_id, rollout, turns, replies, images, rewards, values)

    def _encode_image(self, turn: DemonstrationTurn, picture: Picture) -> bytes:
        """Return the bytes of the image cell of `turn`, which is the dialogue's current turn."""
        # Only an image of the whole board can be rendered again from a cell that stores a state.
        if self.prompting.partial_view:
            return picture.png
        if self.lazy:
            from fairgrid.hub.image import image_cell  # deferred, because it imports `datasets`

            return image_cell(self.dialogue.world, turn.state)["bytes"]
        # The simulator holds the packed state, which `picture` would have to pack again.
        return self.dialogue.env.png() if self.dialogue.prompter.narrator.renders_lazily else picture.png

    def _convert_episodes(self, world: World, episodes: list[_Episode]) -> pa.Table:
        task_ids, rollouts, *per_turn, values = zip(*episodes, strict=True)
        turns, replies, images, rewards = (list(chain.from_iterable(column)) for column in per_turn)
        distance, value, q_values, advantages = map(np.concatenate, zip(*values, strict=True))
        turn_counts, is_optimal = [len(episode.turns) for episode in episodes], advantages == 0
        offsets = np.concatenate([[0], is_optimal.sum(axis=1).cumsum()], dtype=np.int32)
        optimal_names = pa.array(world.actions).take(is_optimal.nonzero()[1])
        prompts = [turn.prompt for turn in turns]
        rows = [{"step": turn.state["step_count"], "state": turn.state} for turn in turns]
        state_table = build_table(world, rows, pa.schema(map(self.schema.field, ("step", "state"))), "state")
        columns = build_chat_columns(self.schema, self.image_column, prompts, replies, images) | {
            "task_id": pa.array(task_ids).take(np.arange(len(episodes)).repeat(turn_counts)),
            "rollout": np.array(rollouts, np.int32).repeat(turn_counts),
            "step": state_table["step"],
            "state": state_table["state"],
            "action": [turn.target_actions[0] for turn in turns],
            "played": [turn.played_actions for turn in turns],
            "optimal_actions": pa.ListArray.from_arrays(offsets, optimal_names),
            "distance": distance,
            "reward": rewards,
            "value": value,
            "q_values": pa.StructArray.from_arrays(list(q_values.T), world.actions),
        }
        return pa.Table.from_pydict(columns, self.schema)
