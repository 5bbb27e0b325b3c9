"""Encodes episodes for the HTML viewer: an index, a compressed chunk per task, and tile atlases."""

import base64
import gzip
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.trajectories import Labels
from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.progress import make_progress_bar
from fairgrid.reports.episodes import EpisodeView, EvaluationResult
from fairgrid.reports.formatting import FAILURE_CAUSES
from fairgrid.reports.frames import FrameStore
from fairgrid.reports.pools import ScoredRun
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task
from fairgrid.worlds.base import Simulator, TiledImages, TileRenderer
from fairgrid.worlds.solver import require_solver

MAX_PAGE_IMAGE_BYTES = 24 * 2**20  # shared among a page's runs
_FrameId = tuple[int, int]  # (sequence index, frame index) in the frame store


class ViewerData:
    """The viewer's data. Exhaust `iter_chunks` first, because it collects what `get_index` returns."""

    def __init__(self, members: Sequence[ScoredRun], get_oracle: Callable[[Suite], Oracle | None]) -> None:
        self._members, self._get_oracle = members, get_oracle
        self._frame_store = FrameStore()
        self._frame_ids: dict[Hashable, _FrameId] = {}
        self._runs: list[dict[str, Any]] = []

    def iter_chunks(self) -> Iterator[tuple[str, str]]:
        """Yield each task's element id, and its episodes as gzipped JSON in base64."""
        # The browser decompresses only the selected task, and model output never becomes markup.
        task_count, store = sum(len(member.result.tasks) for member in self._members), self._frame_store
        with make_progress_bar("Drawing", task_count, "task") as bar:
            for run_index, (entry, result, _) in enumerate(self._members):
                byte_quota = (MAX_PAGE_IMAGE_BYTES - store.byte_count) // (len(self._members) - run_index)
                byte_limit = store.byte_count + byte_quota
                views = list(map(result.get_episode_views, range(len(result.tasks))))
                values = _iter_step_values(self._get_oracle(result.suite), result.tasks, views)
                self._runs.append(_build_run_index(entry, result, views))
                for task_index, episodes in enumerate(views):
                    chunk = _TaskChunk(self._frame_store, self._frame_ids, result, task_index)
                    rollouts = [
                        chunk.encode_episode(view, store.byte_count < byte_limit) | next(values)
                        for view in episodes
                    ]
                    encoded = msgspec.json.encode(chunk.get_tables() | {"rollouts": rollouts})
                    compressed = gzip.compress(encoded, 3, mtime=0)
                    yield f"task-{run_index}-{task_index}", base64.b64encode(compressed).decode()
                    bar.update()

    def get_index(self) -> dict[str, Any]:
        atlases = [
            {
                "tileSize": sequence.atlas.tile_size,
                "tiles": [base64.b64encode(png).decode() for png in sequence.pngs],
            }
            for sequence in self._frame_store.sequences
        ]
        return {"runs": self._runs, "atlases": atlases, "causeDescriptions": FAILURE_CAUSES}


def _get_observation_type(result: EvaluationResult) -> str:
    """Return what the policy observed: the "board", an "egocentric" image, or "text" only."""
    prompting = result.metadata["prompting"]
    return "board" if not prompting else "text" if prompting["text_only"] else prompting["view"]


def _build_run_index(
    entry: dict[str, Any], result: EvaluationResult, views: list[list[EpisodeView]]
) -> dict[str, Any]:
    """Return what the viewer needs before an episode is selected."""
    failures = entry["failures"] or {"losses": [], "greedy_losses": []}
    losses = {
        (row["task_id"], row["rollout"]): {key: row[key] for key in ("cause", "milestone", "decisive_step")}
        for row in failures["greedy_losses" if result.exact else "losses"]
    }
    cause_probabilities = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for row in failures["losses"] if result.exact else ():
        cause_probabilities[row["task_id"]][row["cause"]] += row["episodes"]
    tasks = [
        {
            "id": task.task_id,
            **{
                key: task.metadata.get(key)
                for key in ("level", "factor", "shortest_length", "lower_bound", "best_length")
            },
            "mission": result.suite.world.narrator.get_status(task.initial_state).get("Mission"),
            "exact": {
                "success": outcomes[0].success,
                "reward": outcomes[0].reward,
                "causes": cause_probabilities[task.task_id],
            }
            if result.exact
            else None,
            "rollouts": [
                [
                    view.rollout,
                    view.ending,
                    view.actions.count(None),
                    losses.get((task.task_id, view.rollout)),
                ]
                for view in episodes
            ],
        }
        for task, outcomes, episodes in zip(result.tasks, result.outcomes, views, strict=True)
    ]
    return {
        **{key: entry[key] for key in ("name", "policy_input", "success_means")},
        "view": _get_observation_type(result),
        "partial_view": (entry["prompting"] or {}).get("view") == "egocentric",
        "actions": result.suite.world.actions,
        "tasks": tasks,
    }


def _iter_step_values(
    oracle: Oracle | None, tasks: Sequence[Task], views: Sequence[Sequence[EpisodeView]]
) -> Iterator[dict[str, Any]]:
    """Yield each episode's exact values, or an empty dict if they cannot be proved."""
    episodes = [
        [(task.task_id, view.actions) for view in row] for task, row in zip(tasks, views, strict=True)
    ]
    if oracle and require_solver(oracle.world).always_exact:
        yield from _label_episodes(oracle, list(itertools.chain.from_iterable(episodes)))
        return
    # One call per task, so that a search that exceeds its limit affects only that task.
    for task, task_episodes in zip(tasks, episodes, strict=True):
        yield from _label_episodes(oracle if task.exact else None, task_episodes)


def _label_episodes(
    oracle: Oracle | None, episodes: list[tuple[str, list[str | None]]]
) -> Iterator[dict[str, Any]]:
    try:
        labels = oracle.label_all(episodes, every_action=True) if oracle and episodes else None
    except LimitError:
        labels = None
    return (_encode_labels(labels[index]) if labels else {} for index in range(len(episodes)))


def _encode_labels(labels: Labels) -> dict[str, Any]:
    assert labels.advantages is not None
    optimal_masks = (labels.advantages == 0) @ (1 << np.arange(labels.advantages.shape[1]))  # a bit mask
    # float32 has enough digits and, unlike fixed-point rounding, preserves a small regret.
    values, regrets = (array.astype(np.float32).tolist() for array in (labels.value, -labels.advantage))
    return {"values": values, "regrets": regrets, "optimalMasks": optimal_masks.tolist()}


class _TaskChunk:
    """One task's episodes. Their turns share tables of repeated images and messages."""

    def __init__(
        self,
        frame_store: FrameStore,
        frame_ids: dict[Hashable, _FrameId],
        result: EvaluationResult,
        task: int,
    ) -> None:
        self._frame_store, self._frame_ids, self._view = frame_store, frame_ids, _get_observation_type(result)
        # Only a world with a solver guarantees equal frames for equal node keys, which often recur there.
        self._can_cache_frames = result.suite.world.solver is not None
        self._task_key = result.suite.digest, result.tasks[task].task_id
        self._redact_text = result.redact_text
        self._image_indices: dict[_FrameId, int] = {}
        self._messages: dict[tuple[str | int, ...], int] = {}

    def get_tables(self) -> dict[str, Any]:
        sequences = self._frame_store.sequences
        grids = [(index, sequences[index].grids[frame].tolist()) for index, frame in self._image_indices]
        messages = [  # the history repeats earlier replies
            [self._redact_text(part) if isinstance(part, str) else part for part in message]
            for message in self._messages
        ]
        return {"images": grids, "messages": messages}

    def encode_episode(self, view: EpisodeView, include_images: bool) -> dict[str, Any]:
        self._include_images, self._frames = include_images, list[int]()
        self._prompt_images: dict[int, tuple[Picture, int]] = {}  # by id(); the reference prevents its reuse
        # A prompt with an image may have to render it, which is too slow if only the text is stored.
        include_prompts = include_images or self._view == "text"
        prompts = list(map(self._encode_prompt, view.replay(self._record_frame))) if include_prompts else []
        fields = ("rollout", "ending", "actions", "rewards", "turns", "credit")
        return {name: getattr(view, name) for name in fields} | {"frames": self._frames, "prompts": prompts}

    def _record_frame(self, simulator: Simulator) -> None:
        if self._include_images:
            self._node_key = simulator.get_node_key(0) if self._can_cache_frames else None
            render = simulator.get_tiled_frame if isinstance(simulator, TileRenderer) else simulator.render
            self._frames.append(self._add_image(self._node_key, "board", lambda: render(0)))

    def _add_image(
        self, cache_key: bytes | None, view: str, render: Callable[[], np.ndarray | TiledImages]
    ) -> int:
        """Return the image's index in this chunk. One with a `cache_key` is rendered once per page."""
        key = self._task_key, view, cache_key
        frame_id = self._frame_ids.get(key) or self._frame_store.add_frame(render())
        if cache_key:
            self._frame_ids[key] = frame_id
        return self._image_indices.setdefault(frame_id, len(self._image_indices))

    def _get_image_index(self, image: Picture, is_current: bool) -> int:
        """Return the index of a prompt's image. A new one that is not current is from a few-shot example."""
        if id(image) not in self._prompt_images:
            cache_key = self._node_key if is_current else image.png
            index = self._add_image(cache_key, self._view, lambda: image.array)
            self._prompt_images[id(image)] = image, index
        return self._prompt_images[id(image)][1]

    def _encode_prompt(self, prompt: Prompt) -> list[int]:
        """Return the prompt's message indices. A message is a role followed by texts and image indices."""
        images = iter([self._get_image_index(image, image is prompt.picture) for image in prompt.pictures])
        message_indices = []
        for message in prompt.messages("transformers"):
            content = (
                [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]
            )
            parts = [part["text"] if "text" in part else next(images) for part in content]
            message_indices.append(self._messages.setdefault((message["role"], *parts), len(self._messages)))
        return message_indices
