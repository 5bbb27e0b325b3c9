"""Mixtures of suites in the envs, the dialogue, the table envs, the adapters and the demonstrations."""

import asyncio
import copy
import json
import pickle
from collections import Counter

import gymnasium
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import fairgrid
from fairgrid.adapters import trl, vagen, verl_agent
from fairgrid.errors import InputError, LimitError
from fairgrid.play.mixture_simulator import MixtureSimulator
from fairgrid.suite.mixture import load_suites


@pytest.fixture(scope="module")
def suites(tmp_path_factory):
    """Small suites. `short` and `long` share scenes and rules; `lava` has another board size."""
    root = tmp_path_factory.mktemp("mixture")
    recipes = {
        "short": ("MiniGrid-DoorKey-6x6-v0", range(60), 20, {}),
        "long": ("MiniGrid-DoorKey-6x6-v0", range(30, 150), 30, {}),
        "overlap": ("MiniGrid-DoorKey-6x6-v0", range(30, 90), 20, {}),
        "lava": ("MiniGrid-LavaGapS7-v0", range(60), 24, {}),
        "courier": ("robocourier", range(30), 15, {"grid_size": 4}),
        "costly": ("robocourier", range(20, 50), 15, {"grid_size": 4, "step_cost": 0.5}),
    }
    return {
        name: fairgrid.build_suite(
            root / name, env, args, seeds=seeds, max_steps=steps, validation=4, workers=1
        )
        for name, (env, seeds, steps, args) in recipes.items()
    }


def get_scene(task):
    return str((task.initial_state["grid"], task.initial_state["agent_pos"]))


def find_suite(members, task_id):
    return next(suite for suite in members if task_id in suite["train"].task_ids)


def compute_share(suite, task_ids):
    return np.isin(list(task_ids), suite["train"].task_ids).mean()


@pytest.mark.parametrize(
    ("names", "observation"),
    [
        (["short", "long"], "rgb"),
        (["short", "lava", "long"], "view"),
        (["lava", "short"], "text"),
        (["courier", "costly"], "vector"),
    ],
)
def test_each_episode_equals_that_of_its_own_suite(suites, names, observation):
    members, rng = [suites[name] for name in names], np.random.default_rng(0)
    envs = fairgrid.make_vec(members, 8, observation=observation)
    references = [
        {suite: fairgrid.make(suite, observation=observation) for suite in members} for _ in range(8)
    ]
    observations, info = envs.reset(seed=0)
    current, ended, played, actions = [None] * 8, np.ones(8, bool), set(), None
    rewards = terminated = truncated = np.zeros(8)
    for _ in range(70):
        for slot, (task_id, anchor) in enumerate(zip(info["task_id"], envs.anchors(), strict=True)):
            if ended[slot]:
                current[slot] = references[slot][suite := find_suite(members, task_id)]
                expected = current[slot].reset(options={"task_id": task_id})[0], 0, False, False
                played.add(suite)
            else:
                expected = current[slot].step(actions[slot])[:4]
            actual = observations[slot], rewards[slot], terminated[slot], truncated[slot]
            np.testing.assert_equal(actual, expected)
            assert (envs.get_state(slot), anchor) == (current[slot].get_state(), current[slot].anchor())
            ended[slot] = terminated[slot] or truncated[slot]
        assert envs.single_observation_space.contains(observations[0])
        actions = rng.integers(len(envs.action_names), size=8)
        observations, rewards, terminated, truncated, info = envs.step(actions)
    assert played == set(members)


def test_members_with_the_same_rules_share_a_simulator():
    env = fairgrid.make(["doorkey-8x8", "doorkey-8x8-varied", "doorkey-8x8-shifts"], "validation")
    assert not isinstance(env.simulator, MixtureSimulator)


def test_no_validation_scene_is_trained_on_or_shown_as_an_example(suites):
    members = [suites["short"], suites["long"], suites["overlap"]]
    held_out = {get_scene(task) for suite in members for task in suite["validation"]}
    scenes = {task.task_id: get_scene(task) for suite in members for task in suite["train"]}
    expected_ids = sorted(task_id for task_id, scene in scenes.items() if scene not in held_out)
    env = fairgrid.make(members, "train", "view", order="once")
    assert [env.reset()[1]["task_id"] for _ in env.tasks] == expected_ids
    with pytest.raises(InputError, match="unknown task"):
        env.reset(options={"task_id": min(scenes.keys() - set(expected_ids))})

    prompting = fairgrid.Prompting(shots=1, text_only=True)
    for suite in members:
        fairgrid.Dialogue(suite, prompting=prompting)  # caches a prompter with the unfiltered split
    dialogue = fairgrid.Dialogue(members, prompting=prompting)
    for task_id in expected_ids[:10]:
        dialogue.reset(task_id=task_id)
        assert set(dialogue.prompter.suite["train"].task_ids) <= set(expected_ids)


def test_members_are_sampled_by_weight_and_their_tasks_uniformly(suites):
    envs = fairgrid.make_vec({suites["short"]: 1, suites["lava"]: 3}, 20_000, observation="view")
    counts = Counter(envs.reset(seed=0)[1]["task_id"])
    for suite, share in (suites["short"], 0.25), (suites["lava"], 0.75):
        expected = 20_000 * share / len(suite["train"])
        assert all(abs(counts[task_id] - expected) < 5 * expected**0.5 for task_id in suite["train"].task_ids)


def test_an_env_with_its_own_seed_plays_the_tasks_of_a_single_env(suites):
    mixture = [f"{suites['short'].directory}=3", suites["lava"].directory]
    envs = fairgrid.make_vec(mixture, 2, observation="view")
    env = gymnasium.make(fairgrid.make(mixture, observation="view").spec)
    expected_ids = [env.reset(seed=None if episode else 7)[1]["task_id"] for episode in range(400)]
    assert [envs.reset(seed=None if n else [1, 7])[1]["task_id"][1] for n in range(400)] == expected_ids
    assert compute_share(suites["short"], expected_ids) == pytest.approx(0.75, abs=0.08)


@pytest.mark.parametrize("other", ["long", "lava"])
def test_snapshots_and_states_restore_in_other_slots(suites, other):
    envs = fairgrid.make_vec([suites["short"], suites[other]], 16, observation="view")
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(5, size=(2, 16))
    envs.step(actions[0] % 2)
    snapshot, states, clone = envs.snapshot(), envs.get_state(), pickle.loads(pickle.dumps(envs))
    expected = envs.step(actions[1])[0][::-1]
    clone.restore(pickle.loads(pickle.dumps(snapshot))[::-1])
    envs.reset(options={"state": states[::-1]})
    for restored in clone, envs:
        assert restored.get_state() == states[::-1]
        assert np.array_equal(restored.step(actions[1][::-1])[0], expected)


def test_a_dialogue_has_the_prompts_of_each_member(suites):
    members = [suites["courier"], suites["costly"]]
    dialogue = fairgrid.Dialogue(members)
    for suite in members * 2:
        reference = fairgrid.Dialogue(suite)
        for each in dialogue, reference:
            each.reset(task_id=suite["validation"].task_ids[0][:16])
        branch = dialogue.branch()
        assert branch.step("invalid") == reference.step("invalid")
        assert branch.prompt().messages() == reference.prompt().messages()


def test_incompatible_members_and_invalid_weights_are_refused_by_name(suites):
    short, lava, courier = suites["short"], suites["lava"], suites["courier"]
    for create, message in [
        (lambda: fairgrid.make([short, courier]), "courier cannot be mixed with short: its action set"),
        (
            lambda: fairgrid.make_vec([short, lava], 2, None, "grid"),
            "lava cannot .* short: its grid observation",
        ),
        (lambda: fairgrid.Dialogue([short, lava]), "lava cannot be mixed with short: its image shape"),
        (lambda: fairgrid.make([short, short.directory]), "short is given twice"),
        (lambda: fairgrid.make({short: 0, lava: 1}), "weight of short must be"),
        (lambda: fairgrid.make(["multiroom=heavy"]), "weight of multiroom must be .* got 'heavy'"),
        (lambda: fairgrid.make([short, lava], None, "view").reset(options={"task_id": "x"}), "match 1 task"),
    ]:
        with pytest.raises(InputError, match=message):
            create()
    with pytest.raises(LimitError, match="less extreme weights"):
        trl.prompt_dataset({short: 1e6, lava: 1}, text_only=True)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("names", "observation"), [(["short", "lava"], "view"), (["courier", "costly"], "vector")]
)
def test_a_torch_env_equals_the_vector_env_and_samples_by_weight(suites, names, observation):
    import torch

    mixture = {suites[names[0]]: 1, suites[names[1]]: 4}
    env, rng = fairgrid.make_torch(mixture, observation=observation, tasks=12), np.random.default_rng(0)
    envs = fairgrid.make_vec(mixture, 12, observation=observation, autoreset_mode="disabled")
    state, _ = env.reset(12, index=range(12))
    envs.reset(options={"task_id": env.task_ids})
    running = np.ones(12, bool)
    for actions in rng.integers(len(env.action_names), size=(30, 12)):
        state, step = env.step(state, torch.from_numpy(actions))
        expected = envs.step(actions)
        for actual_values, expected_values in zip(step[:4], expected[:4], strict=True):
            np.testing.assert_allclose(actual_values.numpy()[running], expected_values[running], rtol=1e-6)
        running &= ~(expected[2] | expected[3])
    state, _ = env.reset(4000, seed=0)
    first_tasks = state.task
    for _ in range(30):  # every episode ends, so the compiled step samples the next task
        state, _ = env.step(state, torch.zeros(4000, dtype=torch.int64))
    for tasks in first_tasks, state.task:
        task_ids = np.take(env.task_ids, tasks.numpy())
        assert compute_share(suites[names[0]], task_ids) == pytest.approx(0.2, abs=0.03)


@pytest.mark.needs("jax")
def test_a_jax_env_samples_by_weight(suites):
    import jax

    env = fairgrid.make_jax({suites["short"]: 1, suites["lava"]: 4})
    state, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 4000))
    assert compute_share(suites["short"], np.take(env.task_ids, state.task)) == pytest.approx(0.2, abs=0.03)


def test_trainer_datasets_repeat_training_tasks_by_weight(suites, tmp_path):
    mixture = {str(suites["short"].directory): 1, str(suites["lava"].directory): 3}
    task_ids = list(trl.prompt_dataset(mixture, text_only=True)["task_id"])
    assert set(task_ids) == {*suites["short"]["train"].task_ids, *suites["lava"]["train"].task_ids}
    assert compute_share(suites["lava"], task_ids) == pytest.approx(0.75, abs=0.01)

    train, validation = (
        pq.read_table(path).to_pylist() for path in verl_agent.write_tasks(tmp_path, mixture, text_only=True)
    )
    assert [row["env_kwargs"]["task_id"] for row in train] == task_ids
    assert sorted(Counter(row["data_source"] for row in validation).values()) == [4, 4]

    env = vagen.Environment({"suite": mixture, "split": "train", "text_only": True})
    assert [asyncio.run(env.reset(seed))[1]["task_id"] for seed in range(20)] == task_ids[:20]


@pytest.mark.needs("verifiers")
def test_verifiers_takes_a_mixture_as_json_text(suites):
    from fairgrid.adapters.verifiers import SuiteConfig, SuiteTaskset

    mixture = {str(suites["short"].directory): 1, str(suites["lava"].directory): 3}
    taskset = SuiteTaskset(SuiteConfig(suite=json.dumps(mixture), split="train", text_only=True))
    task_ids = [task.data.id for task in taskset]
    assert compute_share(suites["lava"], task_ids) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("advantage", [None, "optimal"])
def test_trainer_rewards_are_those_of_each_member(suites, advantage):
    members = [suites["courier"], suites["costly"]]
    for suite in members:
        envs = [trl.Environment(each, advantage=advantage) for each in (members, suite)]
        for env in envs:
            env.reset(suite["validation"].task_ids[0])
            env.act("invalid")
        assert envs[0].get_reward() == envs[1].get_reward() != 0


def test_demonstrations_are_those_of_each_member(suites, cli, tmp_path):
    members = [suites["short"], suites["lava"]]
    options = ["--suite", members[0].directory, "--suite", f"{members[1].directory}=2", "--workers", 1]
    result = cli("demos", tmp_path / "mixed", *options, "--text-only")
    assert result.exit_code == 0, result.output
    rows = pq.read_table(tmp_path / "mixed" / "train.parquet").to_pylist()
    episodes = {(row["task_id"], row["rollout"]) for row in rows}
    assert compute_share(members[1], (task_id for task_id, _ in episodes)) == pytest.approx(2 / 3, abs=0.01)
    for index, suite in enumerate(members):
        cli("demos", tmp_path / str(index), "--suite", suite.directory, "--workers", 1, "--text-only")
        expected = pq.read_table(tmp_path / str(index) / "train.parquet").to_pylist()
        assert [
            row for row in rows if not row["rollout"] and row["task_id"] in suite["train"].task_ids
        ] == expected


def test_a_task_id_with_different_rules_in_two_members_is_refused(suites):
    other = copy.copy(short := suites["short"])
    other.name, other.world = "other", type(short.world)(short.world.config | {"tile_size": 8})
    other.manifest = msgspec.structs.replace(short.manifest, world_config=other.world.config)
    with pytest.raises(InputError, match=r"other cannot be mixed with short: .* ambiguous"):
        fairgrid.make([short, other], observation="view")


def test_a_list_of_one_suite_is_that_suite(suites):
    assert load_suites([suites["short"]]) is suites["short"]
