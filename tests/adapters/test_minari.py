import hashlib
import json

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError

minari = pytest.importorskip("minari")

from fairgrid.adapters.minari import export_episodes, export_oracle  # noqa: E402

CHANGING_MISSION_SOURCE = """
from minigrid.envs import EmptyEnv

class ChangingMission(EmptyEnv):
    def __init__(self):
        super().__init__(size=5, max_steps=12)

    def step(self, action):
        if self.agent_dir == 1:
            self.mission = "go south"
        return super().step(action)
"""


@pytest.mark.parametrize(
    ("suite", "observation"),
    [("doorkey-8x8", "rgb"), ("doorkey-8x8", "view"), ("robocourier", "vector"), ("robocourier", "text")],
)
def test_dataset_matches_its_recovered_env(suite, observation, tmp_path):
    loaded = fairgrid.load_suite(suite)
    oracle = fairgrid.Oracle(loaded)
    rows = [
        {"task_id": task.task_id, "actions": oracle.solution(task.initial_state)}
        for task in loaded["validation"][:12]
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    export_episodes("ours/logged-v0", path, loaded, observation=observation)

    dataset = minari.load_dataset("ours/logged-v0")
    env = dataset.recover_environment()
    assert (dataset.env_spec.kwargs["suite"], dataset.action_space) == (suite, env.action_space)
    assert (dataset.total_episodes, dataset.total_steps) == (12, sum(len(row["actions"]) for row in rows))
    megabytes = dataset.storage.get_size()  # the uncompressed images take over 100
    assert dataset.storage.metadata["dataset_size"] == megabytes < 10
    for episode, row, metadata in zip(
        dataset, rows, dataset.storage.get_episode_metadata(range(12)), strict=True
    ):
        assert metadata["options"] == {"task_id": row["task_id"]}
        first, _ = env.reset(options=metadata["options"])
        observations, rewards, terminations, truncations, _ = zip(
            *map(env.step, episode.actions), strict=True
        )
        assert np.array_equal(episode.observations, [first, *observations])
        assert (
            *episode.rewards,
            *episode.terminations,
            *episode.truncations,
        ) == rewards + terminations + truncations
        if observation == "rgb":
            digest = hashlib.sha256(episode.observations[0].tobytes()).hexdigest()
            assert digest == loaded.task(row["task_id"]).metadata["image_sha256"]


def test_oracle_export_has_shortest_solutions(doorkey):
    dataset = export_oracle("oracle-v0", split="validation")
    assert [len(episode) for episode in dataset] == [
        task.metadata["shortest_length"] for task in doorkey["validation"]
    ]
    assert all(episode.infos["success"][-1] for episode in dataset)
    assert list(minari.list_local_datasets()) == ["oracle-v0"]


def test_each_babyai_episode_has_its_mission():
    tasks = fairgrid.load_suite("babyai")["validation"][:4]
    missions = [task.initial_state["mission"] for task in tasks]
    assert len(set(missions)) > 1
    rows = [{"task_id": task.task_id, "actions": ["left"]} for task in tasks]
    export_episodes("babyai-v0", rows, "babyai")
    dataset = minari.load_dataset("babyai-v0")
    assert [metadata["mission"] for metadata in dataset.storage.get_episode_metadata(range(4))] == missions
    for episode, mission in zip(dataset, missions, strict=True):
        assert episode.infos["mission"].tolist() == [mission.encode()] * len(episode.observations)


def test_mission_that_changes_is_stored_for_each_observation(tmp_path):
    (path := tmp_path / "changing_mission.py").write_text(CHANGING_MISSION_SOURCE)
    env = f"{path}:ChangingMission"
    fairgrid.build_suite(tmp_path / "suite", env, seeds=range(1), validation=0, workers=1)
    suite = fairgrid.load_suite(tmp_path / "suite", env=env)
    rows = [{"task_id": suite["train"].task_ids[0], "actions": ["right", "forward"]}]
    (episode,) = export_episodes("changing-v0", rows, suite)
    assert episode.infos["mission"].tolist() == [b"get to the green goal square"] * 2 + [b"go south"]


def test_concurrent_export_with_the_same_id_is_refused(doorkey, monkeypatch):
    from fairgrid.adapters import minari as adapter

    task_id, write_dataset = doorkey["train"].task_ids[0], adapter._write_dataset

    def write_after_other_export(*arguments):
        monkeypatch.setattr(adapter, "_write_dataset", write_dataset)
        export_episodes("ours/same-v0", [{"task_id": task_id, "actions": ["left"]}])
        write_dataset(*arguments)

    monkeypatch.setattr(adapter, "_write_dataset", write_after_other_export)
    with pytest.raises(InputError, match="already exists"):
        export_episodes("ours/same-v0", [{"task_id": task_id, "actions": ["right"]}])
    assert minari.load_dataset("ours/same-v0")[0].actions.tolist() == [0]


def test_run_export_keeps_suite_rewards_and_invalid_replies(cli, tmp_path):
    (policy := tmp_path / "every_other.py").write_text(
        "def reply(prompt): return 'up' if prompt.step % 2 else '?'"
    )
    assert (
        cli(
            "eval", "robocourier", "--policy", f"{policy}:reply", "-n", 3, "--out", tmp_path / "run"
        ).exit_code
        == 0
    )
    logged = [json.loads(line) for line in (tmp_path / "run/episodes.jsonl").read_text().splitlines()]
    dataset = export_episodes("run-v0", tmp_path / "run")
    assert dataset.storage.metadata["fairgrid"]["action_names"] == ["up", "down", "left", "right", "invalid"]
    for episode, line in zip(dataset, logged, strict=True):
        assert episode.actions.tolist() == [4 if action is None else 0 for action in line["actions"]]
        assert episode.rewards.sum() == pytest.approx(line["reward"])
        assert dataset.action_space.contains(episode.actions[0])


@pytest.mark.parametrize(
    ("actions", "cause"), [(["left"] * 65, "row 1: .* after its end"), ([], "row 1: .* no actions")]
)
def test_failed_export_leaves_no_files(doorkey, minari_directory, actions, cause):
    rows = [
        {"task_id": doorkey["train"].task_ids[0], "actions": row_actions}
        for row_actions in (["left"], actions)
    ]
    with pytest.raises(InputError, match=cause):
        export_episodes("ours/bad-v0", rows)
    assert not list(minari_directory.iterdir())


def test_unfinished_episode_is_truncated_and_invalid_ids_are_rejected(doorkey):
    rows = [{"task_id": doorkey["train"].task_ids[0], "actions": ["left", "left"]}]
    assert export_episodes("ours-v0", rows)[0].truncations.tolist() == [False, True]
    for dataset_id, cause in [
        ("ours-v0", "already exists"),
        ("ours", "dataset_id must be a Minari id"),
        ("../up-v0", "dataset_id must be a Minari id"),
    ]:
        with pytest.raises(InputError, match=cause):
            export_episodes(dataset_id, rows)
