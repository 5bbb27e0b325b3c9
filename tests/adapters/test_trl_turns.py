"""Single-turn GRPO with TRL's own trainer, compared with the core env and with `fairgrid eval`."""

import itertools
import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fairgrid
from adapters.test_conformance import INVALID, generate_episode
from fairgrid.adapters.config import parse_adapter_config
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.policies.local_record import read_model_record

pytestmark = pytest.mark.needs("trl", "torch", "peft")
EXAMPLE = Path(__file__).parents[2] / "examples" / "trl_grpo.py"
PROMPTINGS = {
    "choose": fairgrid.Prompting(choose=True, stateless=True),
    "text": fairgrid.Prompting(text_only=True),
    "history": fairgrid.Prompting(history=1),
}


@pytest.fixture(autouse=True)
def silence_experimental_warning(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite") / "doorkey"
    options = {"seeds": range(24), "validation": 4, "max_steps": 16, "workers": 1}
    fairgrid.build_suite(directory, "MiniGrid-DoorKey-5x5-v0", **options)
    return str(directory)


@pytest.fixture(scope="module")
def models(suite, tmp_path_factory):
    options = {"method": "sft", "updates": 4, "batch_size": 8, "eval_tasks": 0}
    return {
        name: fairgrid.run_training(
            suite,
            prompting=prompting,
            max_tokens=None if prompting.choose else 4,
            out=tmp_path_factory.mktemp(name) / "sft",
            **options,
        )["model"]
        for name, prompting in PROMPTINGS.items()
    }


def make_config(directory, **options):
    from trl import GRPOConfig

    defaults = {"num_generations": 4, "per_device_train_batch_size": 16, "max_steps": 2}
    defaults["shuffle_dataset"] = False
    return GRPOConfig(str(directory), use_cpu=True, bf16=False, report_to="none", **defaults | options)


def prepare_arguments(model, suite, **options):
    from fairgrid.adapters.trl_turns import prepare_trainer_arguments

    return prepare_trainer_arguments(
        model, suite, **{"episodes_per_round": 2, "turns_per_round": 4} | options
    )


@pytest.mark.parametrize("name", PROMPTINGS)
def test_training_pass_has_the_sampling_log_probabilities_and_the_evaluation_prompts(
    name, suite, models, tmp_path, monkeypatch
):
    import torch
    from trl import GRPOTrainer

    from fairgrid.adapters.trl_turns import parse_turn

    advantage = None if name == "choose" else "optimal"
    arguments, turns = prepare_arguments(models[name], suite, advantage=advantage), set()

    def record_turns(prompts, **columns):
        turns.update(map(parse_turn, prompts))
        return [0.0] * len(prompts)

    arguments["reward_funcs"] = [arguments["reward_funcs"], record_turns]
    config = make_config(tmp_path, temperature=0.8, learning_rate=1e-2, save_steps=2)
    trainer, batches = GRPOTrainer(args=config, **arguments), []
    compute_loss = trainer.compute_loss

    def record_batch(model, inputs, **options):
        with model.register_forward_hook(lambda *call: batches.append((inputs, call[2].log_probs.detach()))):
            return compute_loss(model, inputs, **options)

    monkeypatch.setattr(trainer, "compute_loss", record_batch)
    trainer.train()

    evaluated = fairgrid.LocalModel(tmp_path / "checkpoint-2")
    assert evaluated.prompting == PROMPTINGS[name]
    dialogue, expected_prompts = fairgrid.Dialogue(suite, "train", prompting=evaluated.prompting), []
    for task_id, replies in turns:
        dialogue.reset(task_id=task_id)  # raises for a validation task
        for text, cut_off in replies:
            dialogue.step(text, cut_off=cut_off)
        prompt = dialogue.prompt()
        [token_ids] = evaluated.runner.chat.encode_for_generation([prompt])["input_ids"].tolist()
        expected_prompts.append((token_ids, [image.tobytes() for image in prompt.images]))
        assert not dialogue.done

    assert len(batches) == 2
    for inputs, log_probs in batches:
        mask = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        assert mask.sum() >= 8
        training_log_probs = log_probs[:, -mask.shape[1] :][mask]
        torch.testing.assert_close(
            training_log_probs, inputs["sampling_per_token_logps"][mask], atol=1e-4, rtol=0
        )
        for index, token_ids in enumerate(inputs["prompt_ids"]):
            images = inputs["images"][index] if "images" in inputs else []
            prompt_ids = token_ids[inputs["prompt_mask"][index].bool()].tolist()
            assert (prompt_ids, [image.tobytes() for image in images]) in expected_prompts


def test_replies_are_sampled_from_the_reported_distribution(suite, models, tmp_path):
    import torch

    torch.manual_seed(0)
    arguments = prepare_arguments(models["choose"], suite, advantage="optimal")
    trainer = SimpleNamespace(args=make_config(tmp_path, temperature=0.7))
    rows = arguments["rollout_func"]([next(iter(arguments["train_dataset"]))["prompt"]] * 400, trainer)
    tokens = [token for [token] in rows["completion_ids"]]
    mode = max(set(tokens), key=tokens.count)
    probability = np.exp(rows["logprobs"][tokens.index(mode)][0])
    assert 0.1 < probability < 0.9
    assert tokens.count(mode) / 400 == pytest.approx(probability, abs=0.08)


def test_each_round_is_played_with_the_current_weights(suite, models):
    import torch

    from fairgrid.adapters.trl_turns import parse_turn

    arguments = prepare_arguments(models["choose"], suite, turns_per_round=8)
    rows, tokenizer = iter(arguments["train_dataset"]), arguments["processing_class"].tokenizer
    for action in ("left", "right"):
        bias = 1e3 * (torch.arange(len(tokenizer)) == tokenizer.convert_tokens_to_ids(action))
        arguments["model"].lm_head.bias = torch.nn.Parameter(bias)
        turns = [parse_turn(row["prompt"]) for row in itertools.islice(rows, 8)]
        assert {reply for turn in turns for reply in turn.replies} == {(action, False)}


def play_scripted(model, options, task_id, replies, turn_index, monkeypatch, tmp_path, tokens=(5,)):
    """Return the row of one turn, and the prompts that a policy with the scripted `replies` received."""
    from fairgrid.adapters.trl_turns import Turn, TurnRollout, make_row

    policy, prompts = fairgrid.LocalModel(model, choose=False), []

    def complete(batch, seeds):
        prompts.extend(batch)
        return [(Reply(replies[turn_index + len(prompts) - 1]), tokens)]

    monkeypatch.setattr(policy, "complete", complete)
    config = parse_adapter_config(options | {"split": "validation"})
    rollout = TurnRollout(config, policy)
    turn = Turn(task_id, tuple((reply, False) for reply in replies[:turn_index]))
    row = make_row(turn, SimpleNamespace(images=[]))
    columns = rollout([row["prompt"]], SimpleNamespace(args=make_config(tmp_path)))
    return {name: values[0] for name, values in columns.items()}, prompts


@pytest.mark.parametrize("options", [{"suite": "doorkey-8x8"}, {"suite": "robocourier", "text_only": True}])
@pytest.mark.parametrize(("noise", "turn_index"), [(0.2, 0), (1.0, 6)])
def test_reward_is_the_core_envs_return_from_the_turn_on(
    models, options, noise, turn_index, monkeypatch, tmp_path
):
    task_id, replies, rewards, _ = generate_episode(options, 1, noise, INVALID)
    dialogue, expected_prompts = fairgrid.Dialogue(**options), []
    dialogue.reset(task_id=task_id)
    for reply in replies:
        expected_prompts.append(dialogue.prompt())
        dialogue.step(reply)
    for method in ("solve", "build_graph"):
        monkeypatch.setattr(type(dialogue.world.solver), method, None)
    row, prompts = play_scripted(
        models["history"], options, task_id, [*replies, "left"], turn_index, monkeypatch, tmp_path
    )
    assert row["turn_reward"] == pytest.approx(sum(rewards[turn_index:]), abs=1e-12)
    assert prompts == expected_prompts[turn_index:]


@pytest.mark.parametrize(("turn_index", "expected_reward"), [(0, -0.9 / 64), (3, 0)])
def test_exact_advantage_scores_only_one_reply(models, turn_index, expected_reward, monkeypatch, tmp_path):
    options = {"suite": "doorkey-8x8", "advantage": "optimal"}
    task_id, replies, *_ = generate_episode(options, 1, invalid=INVALID[:1])
    row, prompts = play_scripted(
        models["history"], options, task_id, replies, turn_index, monkeypatch, tmp_path
    )
    assert (row["turn_reward"], len(prompts)) == (pytest.approx(expected_reward), 1)


@pytest.mark.parametrize(("prefix", "expected_ids", "expected_mask"), [((), [0], [0]), ((7,), [7], [1])])
def test_loss_ends_before_a_sampled_image_token(
    models, prefix, expected_ids, expected_mask, monkeypatch, tmp_path
):
    options, model = {"suite": "doorkey-8x8", "advantage": "optimal"}, models["history"]
    tokens = (*prefix, fairgrid.LocalModel(model).runner.network.config.image_token_id, 8)
    row, _ = play_scripted(
        model, options, generate_episode(options, 1)[0], [""], 0, monkeypatch, tmp_path, tokens
    )
    assert (row["completion_ids"], row["env_mask"]) == (expected_ids, expected_mask)


def test_unsupported_trainer_options_are_rejected(suite, models, tmp_path):
    from trl import GRPOTrainer

    arguments = prepare_arguments(models["choose"], suite)
    with pytest.raises(InputError, match=r"GRPOConfig\.shuffle_dataset must be False .* got True"):
        GRPOTrainer(args=make_config(tmp_path, shuffle_dataset=True), **arguments).train()
    for name, value in {"top_p": 0.9, "mask_truncated_completions": True, "temperature": 0}.items():
        with pytest.raises(InputError, match=f"GRPOConfig.{name} must be .* got {value}"):
            arguments["rollout_func"].apply_trainer_config(make_config(tmp_path, **{name: value}))


@pytest.mark.parametrize("options", [{"split": "validation"}, {"turns_per_round": 0}, {"txt_only": True}])
def test_invalid_setting_is_named_in_the_error(suite, models, options):
    with pytest.raises(InputError, match=next(iter(options))):
        prepare_arguments(models["choose"], suite, **options)


def test_image_processor_options_are_rejected(suite, models, tmp_path):
    path = shutil.copytree(models["choose"], tmp_path / "model") / "fairgrid.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"processor_options": {"do_normalize": False}}))
    with pytest.raises(UnsupportedError, match="do_normalize"):
        prepare_arguments(path.parent, suite)


def test_absolute_positions_are_rejected(suite, models, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(models["text"])
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1)
    for component in (tokenizer, transformers.GPT2LMHeadModel(config)):
        component.save_pretrained(tmp_path / "gpt2")
    with pytest.raises(UnsupportedError, match=r"left padding.* gpt2"):
        prepare_arguments(tmp_path / "gpt2", suite, text_only=True)


def test_choose_is_rejected_if_the_template_has_a_reply_prefix(suite, models, tmp_path):
    path = shutil.copytree(models["choose"], tmp_path / "model") / "chat_template.jinja"
    loop_header = "{% for message in messages if message.role != 'system' %}"
    path.write_text(
        path.read_text().replace(loop_header, loop_header + "{{ ':' if message.role == 'assistant' }}")
    )
    with pytest.raises(UnsupportedError, match=r"prompting\.choose must be False"):
        prepare_arguments(path.parent, suite)


def test_example_saves_a_model_that_eval_prompts_as_in_training(suite, models):
    import click

    main = runpy.run_path(str(EXAMPLE))["main"]
    command = [models["choose"], "--suite", suite, "--out", "trl"]
    main([*command, "--steps", "2", "--prompts", "4"], standalone_mode=False)
    start, trained = fairgrid.LocalModel(models["choose"]), fairgrid.LocalModel("trl")
    assert (trained.prompting, read_model_record("trl").recipe) == (start.prompting, None)
    assert not trained.runner.network.lm_head.weight.equal(start.runner.network.lm_head.weight)
    assert fairgrid.run_eval(suite, policy=trained)["episodes"] == 4
    with pytest.raises(click.BadParameter, match="must be a new directory"):
        main(command, standalone_mode=False)
