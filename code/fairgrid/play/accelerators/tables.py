"""Transition, reward and observation tables over all reachable states of a split."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import InputError, LimitError
from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.stepper import Stepper
from fairgrid.play.task_sampler import TaskSampler
from fairgrid.play.task_selection import TaskSelector
from fairgrid.progress import make_progress_bar
from fairgrid.suite.mixture import Mixture, require_equal
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import SimulatorSnapshot, State, World
from fairgrid.worlds.solver import Graph, require_solver
from fairgrid.worlds.tiles import TileAtlas, split_tiles

MAX_STATES, MAX_OBSERVATION_BYTES = 2**22, 2**31
DEFAULT_TILE_SIZE = 8
_IMAGE_OBSERVATIONS = ("rgb", "egocentric")
_CHUNK_BYTES = 2**24


class Tables(NamedTuple):
    """NumPy, JAX or PyTorch arrays. A node is a state without its step count."""

    starts: Any  # int32 [task]: the initial node
    start_step_counts: Any  # int32 [task]
    budgets: Any  # int32 [task]
    success_reward_offsets: Any  # int32 [task]: the offset of its budget's rewards in `success_rewards`
    success_rewards: Any  # float64: the reward for success, by step count
    successors: Any  # int32 [node * (action_count + 1) + action]; the last action is an invalid reply
    rewards: Any  # float64, indexed as `successors`, or None if only success is rewarded
    outcomes: Any  # uint8 [node]
    observations: Any  # [node, ...]: the observation, or for an image the index of each tile
    tiles: Any  # uint8 [tile, line, 3 * size], or None
    thresholds: Any  # int32 [task]: with `aliases`, the alias table of a mixture's weights, or None
    aliases: Any


def _iter_graphs(
    suites: Sequence[Suite], suite_indexes: Sequence[int], starts: Sequence[State]
) -> Iterator[tuple[int, list[int], Graph]]:
    """Yield the index into `suites`, the task indexes and the state graph for each suite and step budget."""
    keys = [(index, state["max_steps"]) for index, state in zip(suite_indexes, starts, strict=True)]
    remaining_states, sorted_tasks = MAX_STATES, sorted(range(len(starts)), key=keys.__getitem__)
    for (suite_index, _), members in itertools.groupby(sorted_tasks, keys.__getitem__):
        tasks, world = list(members), suites[suite_index].world
        try:
            graph = require_solver(world).build_graph([starts[task] for task in tasks], remaining_states)
        except LimitError as error:
            raise _make_limit_error(world) from error
        if (remaining_states := remaining_states - len(graph.outcome)) <= 0:
            raise _make_limit_error(world)
        yield suite_index, tasks, graph


def _make_limit_error(world: World) -> LimitError:
    return LimitError(
        f"the selected tasks of {world.protocol} exceed the table limit of {MAX_STATES:,} states; "
        "select fewer with tasks=N, or use make_vec"
    )


def _add_to_atlas(atlas: TileAtlas, stepper: Stepper, snapshot: SimulatorSnapshot) -> np.ndarray:
    """Add the image of each state in `snapshot` to `atlas`, and return its tile indexes."""
    if tiled := stepper.get_tiled_observations(snapshot):
        return atlas.add_tiled_images(tiled)
    return atlas.add_tiles(split_tiles(stepper.observe(snapshot), atlas.tile_size))


def _make_steppers(suites: Sequence[Suite], observation: str, tile_size: int) -> dict[World, Stepper]:
    """Create a stepper for the world of each suite. Raise InputError if their observation spaces differ."""
    options: dict[str, Any] = {"tile_size": tile_size} if observation in _IMAGE_OBSERVATIONS else {}
    steppers = {}
    for suite in suites:
        require_solver(suite.world)
        start = suite[suite.scored_split].states[0]
        steppers[suite.world] = stepper = Stepper(suite.world, start, observation, **options)
        if not stepper.space.shape:
            raise InputError(f"observation must name an array observation, got {observation!r}")
        stepper.width = min(stepper.width, 1 + _CHUNK_BYTES // int(np.prod(stepper.space.shape)))
    require_equal(f"{observation} observation space", suites, lambda suite: steppers[suite.world].space)
    return steppers


def _tabulate_observations(
    mdps: Sequence[TabularMdp], steppers: dict[World, Stepper], observation: str, tile_size: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Tabulate the observations and tiles with the worlds' simulators. Nodes past the budget stay zero."""
    atlas, is_image = TileAtlas(tile_size), observation in _IMAGE_OBSERVATIONS
    observe = functools.partial(_add_to_atlas, atlas) if is_image else Stepper.observe

    stepper = steppers[mdps[0].world]
    node_count, (example,) = sum(mdp.nodes for mdp in mdps), observe(stepper, stepper.pack([mdps[0].start]))
    if node_count * example.nbytes > MAX_OBSERVATION_BYTES:
        raise LimitError(
            f"the {observation} observations of {node_count:,} states exceed the limit of "
            f"{MAX_OBSERVATION_BYTES >> 30} GiB; select fewer with tasks=N, or another observation"
        )
    observations, node_offset = np.zeros((node_count, *example.shape), example.dtype), 0
    with make_progress_bar("Tabulating", node_count, "state") as bar:
        for mdp in mdps:
            stepper = steppers[mdp.world]
            for nodes, snapshot in mdp.iter_packed_layers():
                for batch in stepper.iter_batches(np.arange(len(nodes))):
                    observations[node_offset + nodes[batch]] = observe(stepper, snapshot[batch])
                    bar.update(len(batch))
            node_offset += mdp.nodes
    return observations, atlas.get_tiles().reshape(-1, tile_size, 3 * tile_size) if is_image else None


def build_tables(selector: TaskSelector, task_count: int, observation: str, tile_size: int) -> Tables:
    """Build the tables for the first `task_count` tasks of the split."""
    if isinstance(suite := selector.suite, Mixture):
        suites, suite_indexes = suite.rule_groups, suite[selector.tasks.name].rules_indexes.tolist()
    else:
        suites, suite_indexes = [suite], [0] * task_count
    steppers = _make_steppers(suites, observation, tile_size)
    starts = [task.initial_state for task in selector.tasks[:task_count]]
    graphs, nodes = list(_iter_graphs(suites, suite_indexes[:task_count], starts)), 0
    roots, success_reward_offsets = np.empty((2, len(starts)), np.int32)
    successors, success_rewards, rewards, mdps = [], list[np.ndarray](), [], []
    has_step_rewards = not all(require_solver(world).has_only_win_reward for world in steppers)
    for suite_index, tasks, graph in graphs:
        world, budget = suites[suite_index].world, starts[tasks[0]]["max_steps"]
        solver = require_solver(world)
        if has_step_rewards:
            rewards.append(np.zeros(graph.successor.shape) if solver.has_only_win_reward else graph.reward)
        roots[tasks], success_reward_offsets[tasks] = graph.roots + nodes, sum(map(len, success_rewards))
        successors.append(graph.successor + np.int32(nodes))
        success_rewards.append(solver.compute_win_reward(np.arange(budget + 1), budget))
        mdps.append(TabularMdp(world, graph, [starts[task] for task in tasks]))
        nodes += len(graph.outcome)
    return Tables(
        roots,
        np.array([state["step_count"] for state in starts], np.int32),
        np.array([state["max_steps"] for state in starts], np.int32),
        success_reward_offsets,
        np.concatenate(success_rewards),
        np.concatenate(successors, axis=None),
        np.concatenate(rewards, axis=None) if has_step_rewards else None,
        np.concatenate([graph.outcome for *_, graph in graphs]),
        *_tabulate_observations(mdps, steppers, observation, tile_size),
        *TaskSampler(selector.tasks, task_count).alias_table or (None, None),
    )
