"""Export of episodes as a Minari dataset. Episodes are replayed, so every observation is exact."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

import fairgrid
from fairgrid.errors import EpisodeError, InputError, MissingDependencyError, UnsupportedError
from fairgrid.evaluation.trajectories.files import TrajectoriesLike, load_trajectories
from fairgrid.files import stage_output
from fairgrid.oracle.trajectories import Trajectories, parse_trajectories
from fairgrid.play.env import TaskEnv, make
from fairgrid.progress import make_progress_bar
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.shipped import DEFAULT_SUITE, get_shipped_name

try:
    import h5py
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces
    from minari.storage import get_dataset_path
except ImportError as error:
    raise MissingDependencyError("this needs Minari: run `pip install '.[minari]'` in a clone") from error


def export_oracle(
    dataset_id: str,
    suite: SuiteLike = DEFAULT_SUITE,
    split: str = "train",
    *,
    observation: str | None = None,
    revision: str | None = None,
    env: str | type | None = None,
) -> minari.MinariDataset:
    """Save the reference solution of each task of a split as a local Minari dataset.

    Args:
        dataset_id: The Minari id, such as "doorkey/oracle-v0".
        suite: A shipped name, a directory, a Hub id or a loaded suite.
        split: "train" or "validation".
        observation: One of the world's observations. The default is the smallest.
        revision: The commit, branch or tag, if `suite` is a Hub id.
        env: The class, or "FILE.py:Class", that a hosted world may run.

    Returns:
        The dataset.

    Raises:
        InputError: `dataset_id` is malformed or already exists.
        UnsupportedError: The world has no solver.
    """
    suite = load_suite(suite, revision=revision, env=env)
    if not suite.world.solver:
        raise UnsupportedError(
            f"{suite.name} has no shortest wins; log its planner with `fairgrid eval --policy oracle` "
            "and export that run"
        )
    solutions = suite.reference_solutions()
    episodes = parse_trajectories(suite, ((task_id, solutions[task_id]) for task_id in suite[split].task_ids))
    return export_episodes(dataset_id, episodes, observation=observation, algorithm_name="oracle")


def export_episodes(
    dataset_id: str,
    source: TrajectoriesLike,
    suite: SuiteLike | None = None,
    *,
    observation: str | None = None,
    algorithm_name: str = "logged",
    **load_options: Any,
) -> minari.MinariDataset:
    """Save logged episodes as a local Minari dataset, which becomes visible only when it is complete.

    Args:
        dataset_id: The Minari id, such as "doorkey/my-model-v0".
        source: A run directory, a trajectory file, or rows.
        suite: The suite of the episodes, as for `load_trajectories`.
        observation: One of the world's observations. The default is the smallest.
        algorithm_name: The value of that key in the dataset's metadata.
        **load_options: Further keywords for `load_trajectories`.

    Returns:
        The dataset. If any reply was invalid, its action space has one extra action for invalid replies.

    Raises:
        InputError: `dataset_id` is malformed or already exists, or an episode has no actions or has actions
            after its end.
    """
    try:
        namespace = parse_dataset_id(dataset_id)[0]
    except (ValueError, TypeError) as error:
        raise InputError(f"dataset_id must be a Minari id (doorkey/oracle-v0), got {dataset_id!r}") from error
    target = get_dataset_path(dataset_id).resolve()  # Minari needs an absolute path

    def check_conflicts() -> None:
        if target.exists():
            raise InputError(f"{target}: already exists; choose another dataset id")

    # Staged in Minari's root directory, so that a failed export creates no namespace.
    with stage_output(target, check_conflicts, get_dataset_path().resolve()) as staged:
        episodes = load_trajectories(source, suite, **load_options)
        staged.mkdir()
        metadata = {"dataset_id": dataset_id, "algorithm_name": algorithm_name}
        _write_dataset(staged / "data", episodes, observation, metadata)
        if namespace and namespace not in list_local_namespaces():
            create_namespace(namespace)
    return minari.load_dataset(dataset_id)


def _write_dataset(
    path: Path, episodes: Trajectories, observation: str | None, metadata: dict[str, Any]
) -> None:
    suite, world = episodes.suite, episodes.suite.world
    # Refer to a shipped suite by name, so that `recover_environment` works on another machine.
    name = get_shipped_name(suite.directory) or suite
    names = [*world.actions, *["invalid"] * bool((episodes.actions == len(world.actions)).any())]
    with make(name, None, observation or world.spec.cheapest_observation) as env:
        env_spaces = env.observation_space, spaces.Discrete(len(names))
        storage = MinariStorage.new(path, *env_spaces, env.spec, "hdf5", jpeg_encoding=False)
        buffers = _replay_episodes(env, episodes)
        storage.update_episodes(_compress_observations(buffers, path / "main_data.hdf5"))
    description = f"Episodes of the fairgrid suite {suite.name} ({world.protocol})."
    metadata = metadata | {"minari_version": minari.__version__, "description": description}
    provenance = {"format": 1, "version": fairgrid.__version__, "suite_digest": suite.digest}
    storage.update_metadata(metadata | {"fairgrid": provenance | {"action_names": names}})


def _compress_observations(buffers: Iterator[EpisodeBuffer], path: Path) -> Iterator[EpisodeBuffer]:
    """Yield each buffer without its observations, and write those with gzip: Minari offers only JPEG."""
    with h5py.File(path, "a", track_order=True) as file:
        for buffer in buffers:
            yield dataclasses.replace(buffer, observations=None)
            group = file[f"episode_{buffer.id}"]
            _write_observations(group, buffer.observations)
            if buffer.infos and "mission" in buffer.infos:
                group.attrs["mission"] = buffer.infos["mission"][0]


def _write_observations(group: h5py.Group, observations: Any) -> None:
    if isinstance(first_observation := observations[0], str):
        group.create_dataset("observations", data=observations, dtype=h5py.string_dtype())
    elif first_observation.size < 1024:
        group.create_dataset("observations", data=observations)
    else:
        chunks = 1, *first_observation.shape
        group.create_dataset("observations", data=observations, chunks=chunks, compression="gzip")


def _replay_episodes(env: TaskEnv, episodes: Trajectories) -> Iterator[EpisodeBuffer]:
    task_ids, invalid_action = episodes.suite.candidates.task_ids, len(env.action_names)
    with make_progress_bar("Exporting", len(episodes), "episode") as bar:
        for index, task in enumerate(episodes.tasks):
            actions = episodes.actions[episodes.offsets[index] : episodes.offsets[index + 1]].astype(np.int64)
            if not len(actions):
                raise InputError(f"{episodes.where(index)}: the episode has no actions")
            first_observation, _ = env.reset(options=(options := {"task_id": task_ids[task]}))
            initial_state, steps = env.get_state(), []
            missions = [initial_state["mission"]] if "mission" in initial_state else []
            try:
                for action in actions:
                    steps.append(env.skip() if action == invalid_action else env.step(action))
                    if missions:  # a hosted class may change its mission during an episode
                        missions.append(env.get_state()["mission"])
            except EpisodeError as error:
                raise InputError(f"{episodes.where(index)}: the episode has actions after its end") from error
            observations, rewards, terminations, truncations, step_infos = map(list, zip(*steps, strict=True))
            observations.insert(0, first_observation)
            truncations[-1] |= not terminations[-1]  # Minari's convention for an unfinished episode
            infos: dict[str, Any] = {"success": np.array([False, *(info["success"] for info in step_infos)])}
            if missions:
                infos["mission"] = missions
            columns = observations, actions, rewards, terminations, truncations
            yield EpisodeBuffer(index, None, options, *columns, infos)
            bar.update()
