"""Log-probabilities, losses and gradients, against direct computations without merging or caches."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import fairgrid
from fairgrid.training.config import TrainingConfig
from fairgrid.training.tasks import TaskMixture

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")

from fairgrid.evaluation.policies import local_forward  # noqa: E402
from fairgrid.evaluation.policies.local_record import ModelRecord  # noqa: E402
from fairgrid.evaluation.policies.local_weights import load_model  # noqa: E402
from fairgrid.training import exact, policy_loss, rollout  # noqa: E402
from fairgrid.training.actor import Actor  # noqa: E402
from fairgrid.training.advantages import AdvantageEstimator, resolve_method  # noqa: E402
from fairgrid.training.learner import Learner  # noqa: E402

CHOOSING = fairgrid.Prompting(choose=True, stateless=True)


def set_up_training(model, suite, prompting, **options):
    config = TrainingConfig.from_options(options, False).fill_defaults(False, True)
    record = ModelRecord(prompting=prompting, max_tokens=None if prompting.choose else 4)
    actor = Actor(load_model(str(model)), config, accelerate.Accelerator(), record)
    tasks = TaskMixture(suite, prompting)
    return SimpleNamespace(config=config, actor=actor, learner=Learner(actor, config), tasks=tasks)


def sample_episodes(setup, task_count, group_size, seed=0):
    rng = np.random.default_rng(seed)
    groups = [rollout.Group.create(*task) for task in setup.tasks.sample(task_count, rng)]
    return rollout.sample_episodes(groups, group_size, setup.actor, rng)


def compute_plain_log_probs(actor, prompt, tokens):
    """One forward pass of one unpadded sequence, through the model's own processor."""
    chat = actor.runner.chat
    inputs = chat._call_processor([prompt], [chat._render(prompt, None)])
    if actor.scores_choices:
        name_ids = chat.tokenizer.convert_tokens_to_ids(list(prompt.actions))
        alias_ids = chat.tokenizer.convert_tokens_to_ids([f" {name}" for name in prompt.actions])
        assert not set(name_ids) & set(alias_ids)
        return (actor.network(**inputs).logits[:, -1, name_ids] / actor.temperature).log_softmax(-1)
    inputs = local_forward._append_tokens(inputs, torch.tensor([tokens]))
    return (actor.network(**inputs).logits[0, -len(tokens) - 1 : -1] / actor.temperature).log_softmax(-1)


def assert_close_vectors(actual, expected, tolerance):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "idefics3", "qwen2_vl"])
def test_sampling_and_training_log_probs_agree(kind, save_tiny_model, small_suite, monkeypatch):
    prompting = fairgrid.Prompting(text_only=kind not in ("idefics3", "qwen2_vl"), system="Play.")
    setup = set_up_training(save_tiny_model(kind), small_suite, prompting, temperature=0.7)
    dialogue, prompts, sampled_logits = setup.tasks.sources[0].dialogue, [], []
    for index, replies in (0, []), (1, ["left", "?"]):
        dialogue.reset(index=index)
        for reply in replies:
            dialogue.step(reply)
        prompts += [dialogue.prompt()] * 2  # equal prompts are merged, and the two pairs differ in length
    add_noise = local_forward._GumbelSampler.__call__

    def record_logits(sampler, input_ids, scores):
        sampled_logits.append(scores.clone())
        return add_noise(sampler, input_ids, scores)

    monkeypatch.setattr(local_forward._GumbelSampler, "__call__", record_logits)
    replies = [completion.tokens for completion in setup.actor.complete(prompts, [1, 2, 3, 4])]
    assert len(set(replies)) == 4
    sampled = (torch.stack(sampled_logits, 1) / 0.7).log_softmax(-1)
    replies[1] = replies[1][:2]  # so that the replies are padded too
    for index, actual in enumerate(setup.actor.compute_log_probs(prompts, replies)):
        assert actual.requires_grad
        torch.testing.assert_close(actual, sampled[index, : len(actual)], atol=1e-4, rtol=0)
        expected = compute_plain_log_probs(setup.actor, prompts[index], replies[index])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_choice_probabilities_equal_those_of_training_and_of_eval(weak_model, small_suite):
    setup = set_up_training(weak_model, small_suite, CHOOSING, temperature=1.5)
    prompts = [turn.prompt for episode in sample_episodes(setup, 2, 2) for turn in episode.turns]
    trained = torch.cat(setup.actor.compute_log_probs(prompts, ())).exp().detach()
    for policy in setup.actor, fairgrid.LocalModel(weak_model, temperature=1.5):
        sampled = [reply.probabilities[:-1] for reply in policy.generate_replies(prompts)]
        np.testing.assert_allclose(sampled, trained, atol=1e-5)


@pytest.mark.parametrize("kind", ["new", "llama", "idefics3"])
def test_merged_gradient_equals_that_of_a_plain_loop(kind, weak_model, save_tiny_model, small_suite):
    model = weak_model if kind == "new" else save_tiny_model(kind)
    free_text = fairgrid.Prompting(text_only=kind == "llama", stateless=True, system="Play.")
    options = {"micro_batch_size": 5, "entropy_coef": 0.3, "kl_coef": 0.7}
    setup = set_up_training(model, small_suite, CHOOSING if kind == "new" else free_text, **options)
    actor, reference = (
        setup.actor,
        set_up_training(model, small_suite, setup.tasks.sources[0].dialogue.prompting),
    )
    turns = [turn for episode in sample_episodes(setup, 2, 2) for turn in episode.turns[:5]] * 2
    frozen = actor.copy_frozen_runner()
    with torch.no_grad():
        actor.network.get_output_embeddings().weight.mul_(0.8)  # so that the KL term has a gradient
    advantages = np.cos(np.arange(len(turns))).tolist()
    samples = [
        policy_loss.TurnSample(turn.prompt, turn.tokens, advantage, 0.25)
        for turn, advantage in zip(turns, advantages, strict=True)
    ]
    loss = policy_loss.PolicyLoss(actor, setup.config, frozen)
    merged = loss.merge_samples(samples)
    assert 5 < len(merged) <= len(samples) // 2
    setup.learner.compute_gradient(merged, loss.compute_losses)
    actual = setup.learner.flatten_gradient()

    actor.network.zero_grad(set_to_none=False)
    for prompt, tokens, advantage, weight, _ in samples:
        log_probs = compute_plain_log_probs(actor, prompt, tokens)
        reference_log_probs = compute_plain_log_probs(reference.actor, prompt, tokens).detach()
        entropy = -(log_probs.exp() * log_probs).sum()
        kl = (log_probs.exp() * (log_probs - reference_log_probs)).sum()
        objective = advantage * log_probs[range(len(tokens)), tokens].sum() + 0.3 * entropy - 0.7 * kl
        (-weight * objective).backward()
    assert_close_vectors(actual, setup.learner.flatten_gradient(), 1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_objective", "has_gradient"),
    [(1.1, 1, 1.1, True), (1.5, 1, 1.2, False), (0.5, 1, 0.5, True), (0.5, -1, -0.8, False),
     (2, -1, -2, True), (4, -1, -3, False)],
)  # fmt: skip
def test_ratios_are_clipped(weak_model, small_suite, ratio, advantage, expected_objective, has_gradient):
    setup = set_up_training(weak_model, small_suite, CHOOSING, preset="verl")
    dialogue = setup.tasks.sources[0].dialogue
    dialogue.reset(index=0)
    log_prob = compute_plain_log_probs(setup.actor, dialogue.prompt(), ())[0, 1].item()
    sample = policy_loss.TurnSample(dialogue.prompt(), (1,), advantage, 1.0, [log_prob - np.log(ratio)])
    loss = policy_loss.PolicyLoss(setup.actor, setup.config, None)
    metrics = setup.learner.compute_gradient([[sample]], loss.compute_losses)
    assert metrics["loss"] == pytest.approx(-expected_objective, abs=1e-4)
    assert setup.learner.flatten_gradient().any() == has_gradient


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("episode-sum", [1 / 2] * 3), ("token-mean", [1 / 10] * 3), ("episode-mean", [1 / 8, 1 / 8, 1 / 12])],
)
def test_loss_reductions(reduction, expected):
    weights = policy_loss.compute_token_weights(np.array([0, 0, 1]), np.array([1, 3, 6]), reduction, 2)
    assert weights.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("preset", "win", "loss"),
    [
        (None, 1.207615, -0.724569),
        ("verl", 1.207612, -0.724567),
        ("slime", 1.207612, -0.724567),
        ("trl", 0.625 / (0.517549 + 1e-4), -0.375 / (0.517549 + 1e-4)),
        ("verl-agent", 2.667919, -0.373509),
    ],
)
def test_presets_reproduce_the_advantages_of_their_trainers(preset, win, loss):
    config = TrainingConfig.from_options({"preset": preset}, False)
    rewards = [[0] * (length - 1) + [config.reward_scale] for length in (10, 11, 14)] + [[0] * 50] * 5
    advantages = resolve_method("grpo", config).function(fairgrid.Rollouts.of(rewards))
    assert advantages.tolist() == pytest.approx([win] * 35 + [loss] * 250, abs=6e-7)


def test_the_invalid_penalty_reaches_the_episode_or_only_its_step(weak_model, small_suite):
    setup = set_up_training(weak_model, small_suite, CHOOSING, invalid_penalty=1.0)
    group = rollout.Group.create(*setup.tasks.sample(1, np.random.default_rng(0))[0])
    episodes = [rollout.Episode(group, group.start.branch()) for _ in range(2)]
    for episode, replies in zip(episodes, (["left", "?"], ["left", "left"]), strict=True):
        for reply in replies:
            episode.play_turn(episode.dialogue.prompt(), (0,), reply, False)
    for placement, expected in ("episode", [-0.5, -0.5, 0.5, 0.5]), ("step", [0.25, -0.75, 0.25, 0.25]):
        config = dataclasses.replace(setup.config, penalty_placement=placement, statistics="steps")
        estimator = AdvantageEstimator(resolve_method("dr-grpo", config), setup.actor, config, None)
        assert estimator.estimate(episodes, None).tolist() == expected


def test_exact_gradient_is_the_derivative_of_the_exact_return(weak_model, small_suite):
    setup = set_up_training(weak_model, small_suite, CHOOSING)
    setup.actor.network.double()
    [source] = setup.tasks.sources
    tasks = [(source, task_id) for task_id in exact.select_task_ids(small_suite["validation"], 2)]
    gradient, start = (
        exact.compute_exact_gradient(setup.actor, setup.learner, tasks),
        setup.learner.flatten_parameters(),
    )
    returns = []
    for step in 1e-4, -1e-4:
        torch.nn.utils.vector_to_parameters(
            start + step * gradient / gradient.norm(), setup.learner.parameters.values()
        )
        setup.actor.invalidate_caches()
        returns.append(exact.compute_exact_return(setup.actor, source, 2))
    assert (returns[0] - returns[1]) / 2e-4 == pytest.approx(gradient.norm().item(), rel=0.02)


def test_exact_return_equals_an_exact_evaluation(weak_model, small_suite):
    setup = set_up_training(weak_model, small_suite, CHOOSING)
    summary = fairgrid.run_eval(
        small_suite, policy=fairgrid.LocalModel(weak_model), exact=True, tasks=3, out="run"
    )
    assert 0 < summary["success_rate"] < 1
    actual = exact.compute_exact_return(setup.actor, setup.tasks.sources[0], 3)
    assert actual == pytest.approx(summary["mean_reward"], abs=1e-5)


def test_played_branches_have_the_exact_mean_return(weak_model, small_suite):
    setup = set_up_training(weak_model, small_suite, CHOOSING)
    [episode], [source] = sample_episodes(setup, 1, 1), setup.tasks.sources
    episode = episode.fork(3)
    policy = exact.ActorPolicy(setup.actor, source)
    values = source.oracle.label(episode.group.task_id, episode.dialogue.actions, policy=policy).value
    returns = rollout.sample_branch_returns([episode], 150, setup.actor, np.random.default_rng(0))
    assert values.max() > 0.03
    np.testing.assert_allclose(returns.mean(1), values, atol=4 * returns.std() / 150**0.5)


def test_leaves_of_a_tree_share_a_prefix_with_its_trunk(weak_model, small_suite):
    setup, rng = set_up_training(weak_model, small_suite, CHOOSING), np.random.default_rng(0)
    groups = [rollout.Group.create(*task) for task in setup.tasks.sample(2, rng)]
    leaves = rollout.sample_trees(groups, 6, setup.actor, rng)
    assert [leaf.tree for leaf in leaves] == np.arange(4).repeat(3).tolist()
    assert all(leaf.dialogue.done and leaf.dialogue.turns == len(leaf.turns) for leaf in leaves)
    assert sum(leaf.turns[0] is leaves[3 * leaf.tree].turns[0] for leaf in leaves) > 8


@pytest.mark.parametrize("suite", ["doorkey-8x8", "lava-crossing", "robocourier"])
def test_resampling_encoder_equals_the_processor(suite):
    from fairgrid.evaluation.policies.local_chat import ChatEncoder
    from fairgrid.training.new_model import create_model

    dialogue, prompts = fairgrid.Dialogue(suite, prompting={"history": 1}), []
    chat = ChatEncoder("new", create_model([dialogue]).processor, {})
    dialogue.reset(seed=1)
    for reply in "left", "?", "right":
        prompts.append(dialogue.prompt())
        dialogue.step(reply)
    actual = chat.encode_for_generation(prompts)
    expected = chat._call_processor(prompts, [chat._render(prompt, None) for prompt in prompts])
    assert chat._resampling_encoder and actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
