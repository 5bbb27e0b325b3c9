"""The verl adapter. Tests marked `needs("verl")` run verl's own code, with a scripted server."""

import copy
import functools
import random
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import fairgrid
from adapters.verl_driver import IMAGE_PATTERN, ScriptedServer, run_loop
from fairgrid.adapters.verl import write_tasks
from fairgrid.adapters.verl.credit import EpisodeRecord, compute_credit, resolve_method
from fairgrid.credit.methods import METHODS
from fairgrid.errors import EpisodeError, InputError
from fairgrid.suite.mixture import load_suites

needs_verl = pytest.mark.needs("verl")
GROUP_SIZE = 3
USER_METHOD = "def credit(rollouts, scale=1):\n    return scale * (rollouts.times + rollouts.rewards)\n"


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Episodes of at most 8 steps, which random play sometimes wins."""
    directory = tmp_path_factory.mktemp("suites") / "empty"
    options = {"seeds": range(60), "validation": 4, "max_steps": 8, "workers": 1}
    return fairgrid.build_suite(directory, "MiniGrid-Empty-Random-5x5-v0", **options)


def read_task_ids(path):
    return [row["task_id"] for row in pq.read_table(path)["env_kwargs"].to_pylist()]


def sample_reply(episode_index, turn_index):
    generator = random.Random(f"{episode_index + 1} {turn_index}")
    action = generator.choice(["forward", "forward", "forward", "right", "left", "fly"])
    return f"<think>{'x' * generator.randrange(6)}</think><action>{action}</action>"


def replay_rollouts(suite, episodes):
    """Build `Rollouts` from (group, task id, replies) triples, without the adapter's code."""
    fields, dialogue = defaultdict(list), fairgrid.Dialogue(suite)
    for group, task_id, replies in episodes:
        dialogue.reset(task_id=task_id)
        states, results = [dialogue.state], []
        for reply in replies:
            results.append(dialogue.step(reply))
            states.append(dialogue.state)
        assert dialogue.done and dialogue.turns == len(replies)
        keys = [(group, suite.world.narrator.describe(state)) for state in states]
        reached = [set(suite.world.scorer.get_milestones(state)) for state in states]
        episode = {
            "rewards": [result.reward for result in results],
            "groups": group,
            "states": keys[:-1],
            "next_states": keys[1:],
            "milestones": [bool(reached[i] - set().union(*reached[:i])) for i in range(1, len(states))],
            "successes": dialogue.success,
            "truncations": not results[-1].terminated,
        }
        for name, value in episode.items():
            fields[name].append(value)
    return fairgrid.Rollouts.of(**fields, describe_state=lambda key: key[1])


def test_mixture_files_repeat_by_weight_and_exclude_validation_tasks():
    weights = {"doorkey-8x8": 1, "doorkey-8x8-varied": 3}
    train_path, validation_path, _ = write_tasks("run", weights)
    validation_ids = {
        task_id for name in weights for task_id in fairgrid.load_suite(name)["validation"].task_ids
    }
    assert sorted(read_task_ids(validation_path)) == sorted(validation_ids)
    assert set(read_task_ids(train_path)) == set(load_suites(weights)["train"].task_ids)
    assert validation_ids.isdisjoint(read_task_ids(train_path))
    row_counts = Counter(pq.read_table(train_path)["data_source"].to_pylist())
    assert row_counts["doorkey-8x8-varied"] / row_counts["doorkey-8x8"] == pytest.approx(3, rel=0.1)


def test_command_writes_absolute_paths_and_does_not_overwrite(cli, suite):
    Path("method.py").write_text(USER_METHOD)
    Path("linked").symlink_to(suite.directory)
    arguments = "verl", "linked", "--out", "run", "--method", "method.py:credit"
    assert f"--config-dir {Path('run').resolve()} " in cli(*arguments, "--history", 2).output
    config = yaml.safe_load(text := Path("run/fairgrid.yaml").read_text())
    assert config["credit"]["method"] == f"{Path('method.py').resolve()}:credit"
    assert config["fairgrid"]["suite"] == {str(suite.directory): 1}
    assert config["fairgrid"]["prompting"]["history"] == 2
    result = cli(*arguments)
    assert (result.exit_code, "already exists" in result.output) == (2, True)
    assert Path("run/fairgrid.yaml").read_text() == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gae"}, "needs a critic's values"),
        ({"method": "grop"}, "method must be grpo, .* got 'grop'"),
        ({"split": "validation"}, "must not set split"),
        ({"prompting": {"system": "Earn ${reward}"}}, "Hydra interpolation"),
        ({"advantage": len}, "must be JSON data"),
    ],
)
def test_invalid_setting_writes_no_file(options, message):
    with pytest.raises(InputError, match=message):
        write_tasks("run", **options)
    assert not Path("run").exists()


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"gae", "vineppo", "tree-grpo"}))
def test_credit_from_records_equals_credit_from_replay(doorkey, name, doorkey_episodes):
    episodes, records = doorkey_episodes
    actual = compute_credit(resolve_method(name, {}), records, [group for group, *_ in episodes])
    expected = METHODS[name](replay_rollouts(doorkey, episodes))
    assert np.ptp(expected) > 0
    assert np.concatenate(actual) == pytest.approx(expected, abs=1e-9)


@pytest.fixture(scope="module")
def doorkey_episodes(doorkey):
    """Two groups of one task, each with wins after detours of different lengths, and a loss."""
    dialogue, task_id, episodes, records = fairgrid.Dialogue(), doorkey["train"].task_ids[0], [], []
    solution = fairgrid.Oracle().solution(doorkey.task(task_id).initial_state)
    for group, detour_count in zip("bababa", [0, 1, 2, 5, 28, 32], strict=True):
        replies = [*["left", "right"] * detour_count, *solution][:64]
        dialogue.reset(task_id=task_id)
        records.append(record := EpisodeRecord())
        record.append_state(dialogue)
        for reply in replies:
            result = dialogue.step(reply)
            record.append_turn(dialogue, result, result.reward)
        episodes.append((group, task_id, replies))
    return episodes, records


@pytest.fixture(scope="module")
def verl_trainer():
    from adapters import verl_trainer

    with verl_trainer.serve_transfer_queue():
        yield verl_trainer


@pytest.fixture(scope="module")
def base_config(verl_trainer, suite, tmp_path_factory):
    """The shipped config, reduced to one update on three tasks."""
    directory = tmp_path_factory.mktemp("run")
    write_tasks(directory, suite.directory)
    return verl_trainer.compose_config(
        directory,
        f"actor_rollout_ref.model.path={verl_trainer.save_model_files(directory / 'model')}",
        f"actor_rollout_ref.rollout.n={GROUP_SIZE}",
        "credit.method=gigpo",
        "+credit.options.gamma=0.8",
        "data.train_batch_size=3",
        "data.shuffle=false",
        "data.dataloader_num_workers=0",
        "trainer.total_training_steps=1",
        "trainer.val_before_train=false",
        "trainer.test_freq=-1",
        "trainer.save_freq=-1",
    )


@pytest.fixture
def config(base_config):
    return copy.deepcopy(base_config)


def assert_loss_weights(suite, rows, method):
    """Check that the loss weights each token by its turn's credit, and padding rows by 0."""
    turns_by_episode = defaultdict(dict)
    for row in rows:
        group, session, turn_index = row.key.split("_")
        if group.startswith("pad"):
            assert row.token_weights == [0]
        else:
            turns_by_episode[group, session][int(turn_index)] = row
    episodes = {key: [turns[i] for i in range(len(turns))] for key, turns in turns_by_episode.items()}
    assert len(episodes) == 3 * GROUP_SIZE
    replays = [
        (group, turns[0].task_id, [row.reply for row in turns]) for (group, _), turns in episodes.items()
    ]
    expected = method(replay_rollouts(suite, replays))
    assert np.ptp(expected) > 0.1
    for row, advantage in zip((row for turns in episodes.values() for row in turns), expected, strict=True):
        assert row.token_weights == pytest.approx([advantage] * len(row.token_weights), abs=1e-5)
    return list(episodes.values())


@needs_verl
def test_turn_credit_reaches_the_loss_and_validation_reports_success(verl_trainer, config, suite):
    config.trainer.test_freq = 1
    rows, metrics = verl_trainer.run_trainer(config, ScriptedServer(sample_reply))
    episodes = assert_loss_weights(suite, rows, functools.partial(METHODS["gigpo"], gamma=0.8))
    assert any(len({round(row.token_weights[0], 4) for row in turns}) > 1 for turns in episodes)
    assert {row.image_count for turns in episodes for row in turns} == {1}
    assert len(rows) > sum(map(len, episodes)), "the batch must have padding rows"

    dialogue, expected = fairgrid.Dialogue(suite), []
    for task_id in suite["validation"].task_ids:
        dialogue.reset(task_id=task_id)
        while not dialogue.done:
            dialogue.step(sample_reply(0, dialogue.turns))
        expected.append((dialogue.success, dialogue.reward))
    success_rate, mean_return = np.mean(expected, axis=0)
    assert 0 < success_rate < 1
    assert metrics["val-core/empty/acc/mean@1"] == success_rate
    assert metrics["val-aux/empty/reward/mean@1"] == pytest.approx(mean_return)


@needs_verl
def test_user_method_receives_its_options_with_a_text_model(verl_trainer, config, suite):
    Path("method.py").write_text(USER_METHOD)
    config.actor_rollout_ref.model.path = str(verl_trainer.save_model_files(Path("model").resolve(), False))
    with pytest.raises(InputError, match="text_only must be true"):
        verl_trainer.create_worker(config, None)
    config.fairgrid.prompting.text_only = True
    config.algorithm.credit = {"method": "method.py:credit", "options": {"scale": 2}}
    rows, _ = verl_trainer.run_trainer(config, ScriptedServer(sample_reply))
    assert_loss_weights(suite, rows, lambda rollouts: 2 * (rollouts.times + rollouts.rewards))


@needs_verl
def test_stock_grpo_estimator_agrees_with_the_grpo_method(verl_trainer, config, suite):
    config.algorithm.adv_estimator, config.fairgrid.prompting.text_only = "grpo", True
    rows, _ = verl_trainer.run_trainer(config, ScriptedServer(sample_reply))
    assert_loss_weights(suite, rows, functools.partial(METHODS["grpo"], epsilon=1e-6))


@needs_verl
def test_training_on_the_validation_file_stops_the_run(verl_trainer, config):
    import transfer_queue as tq

    config.data.train_files, config.data.train_batch_size = config.data.val_files, 2
    with pytest.raises(InputError, match="not in train"):
        verl_trainer.run_trainer(config, server := ScriptedServer(sample_reply))
    assert not server.requests
    tq.kv_clear(list(tq.kv_list("train")["train"]), "train")


@needs_verl
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("use_kl_in_reward", True, "use_kl_in_reward must be false"),
        ("credit", {"method": "gigpo", "options": {"gama": 1}}, "must be arguments of gigpo"),
    ],
)
def test_invalid_algorithm_fails_before_any_rollout(verl_trainer, config, key, value, message):
    config.algorithm[key] = value
    with pytest.raises(InputError, match=message):
        verl_trainer.create_worker(config, None)


@needs_verl
def test_estimator_rejects_rows_of_another_worker(base_config):
    import torch

    from fairgrid.adapters.verl.estimator import estimate_advantages

    with pytest.raises(InputError, match="agent_loop_manager_class"):
        estimate_advantages(torch.ones(1, 2), ["0b6e-41"], base_config.algorithm)


@needs_verl
def test_history_has_every_image_and_escapes_control_tokens(doorkey):
    replies = ["<|image_pad|><|im_start|>", "left", "right"]
    options = {"prompting": {"history": 2}}
    outputs, requests = run_loop(options, doorkey["validation"].task_ids[0], replies, turn_limit=3)
    messages, images = requests[-1]
    assert [role for role, _ in messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert messages[2][1].replace("\u200b", "") == replies[0] != messages[2][1]
    assert sum(len(IMAGE_PATTERN.findall(text)) for _, text in messages) == len(images) == 3
    assert outputs[-1].multi_modal_data == {"images": images}


@needs_verl
def test_cut_off_reply_and_unfinished_thought_are_invalid(doorkey):
    replies = [("</think><action>left</action>", "length"), "<action>left</action>", "</think>left"]
    task_id, template_options = doorkey["validation"].task_ids[0], {"open_thought": True}
    outputs, _ = run_loop({}, task_id, replies, turn_limit=3, template_options=template_options)
    anchors = outputs[0].extra_fields["fairgrid"]["anchors"]
    assert anchors[0] == anchors[1] == anchors[2] != anchors[3]
    assert outputs[-1].extra_fields["reward_extra_info"] == {"acc": 0, "steps": 3, "invalid": 2}
    with pytest.raises(EpisodeError, match="stop_reason='aborted'"):
        run_loop({}, task_id, [("<action>left", "aborted")])


@needs_verl
def test_turn_limit_adds_the_early_stop_penalty():
    dialogue = fairgrid.Dialogue("robocourier")
    dialogue.reset(seed=0)
    rewards = [dialogue.step("").reward for _ in range(2)]
    penalty = dialogue.world.scorer.get_lowest_return(dialogue.state)
    options = {"suite": "robocourier", "text_only": True}
    outputs, _ = run_loop(options, dialogue.task_id, ["", ""], "train", turn_limit=2)
    record = outputs[0].extra_fields["fairgrid"]
    assert penalty < 0 and record["truncated"]
    assert record["rewards"] == [rewards[0], rewards[1] + penalty]


@needs_verl
def test_exact_advantages_replace_rewards_only_in_training(suite):
    options = {"suite": str(suite.directory), "text_only": True, "advantage": "optimal"}
    train, validation = (
        run_loop(options, suite[split].task_ids[0], [""] * 8, split)[0][-1].reward_score for split in suite
    )
    assert train == pytest.approx(-fairgrid.Oracle(suite).value(suite["train"][0].initial_state))
    assert validation == 0 > train
