import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import fairgrid
from fairgrid.credit import study
from fairgrid.credit.methods import CONTROLS, METHODS
from fairgrid.credit.networks import Critic, PolicyNetwork
from fairgrid.errors import InputError, LimitError


@pytest.fixture(autouse=True)
def limit_graded_episodes(monkeypatch):
    monkeypatch.setattr(study, "GRADED_EPISODE_COUNT", 256)


def test_the_networks_gradient_equals_finite_differences():
    rng = np.random.default_rng(0)
    network, inputs, actions = PolicyNetwork(5, 3, rng), rng.normal(size=(7, 5)), rng.integers(3, size=7)
    network.parameters = [rng.normal(size=parameter.shape) / 3 for parameter in network.parameters]
    hidden, probabilities = network.forward(inputs)
    gradients = network.backward(inputs, hidden, np.eye(3)[actions] - probabilities)
    before = np.log(probabilities[range(7), actions]).sum()
    for weight, gradient in zip(network.parameters, gradients, strict=True):
        perturbation = rng.normal(size=weight.shape) * 1e-7
        weight += perturbation
        change = np.log(network.forward(inputs)[1][range(7), actions]).sum() - before
        weight -= perturbation
        assert change == pytest.approx((gradient * perturbation).sum(), rel=1e-4)


def test_critic_fits_linear_returns_and_restores_from_its_arrays():
    rng = np.random.default_rng(0)
    hidden, time_left = rng.normal(size=(500, 3)), rng.random(500)
    returns = hidden @ [1, -2, 0.5] + time_left
    critic, restored, features = Critic(3), Critic(3), Critic.features(hidden, time_left)
    critic.learn(features, returns)
    assert np.std(critic.values(features) - returns) < 0.05 * returns.std()
    assert all(isinstance(value, np.ndarray) for value in vars(critic).values())
    vars(restored).update({name: array.copy() for name, array in vars(critic).items()})
    for instance in critic, restored:
        instance.learn(features, -returns)
    assert restored.values(features).tolist() == critic.values(features).tolist()


def test_study_scores_and_ranks_builtin_and_custom_methods(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_credit.py").write_text(
        "def doubled(rollouts): return 2 * rollouts.advantages\n"
        "def negated(rollouts): return -rollouts.advantages\n"
    )
    options = [
        "--seeds",
        2,
        "--tasks",
        2,
        "--updates",
        8,
        "--baseline",
        "vineppo",
        "--plot",
        tmp_path / "a.svg",
    ]
    options += [f"--method={tmp_path}/own_credit.py:{name}" for name in ("doubled", "negated")]
    summary = json.loads(cli("study", *options, "--json").stdout)
    methods = summary["methods"]
    assert set(methods) == {"doubled", "negated", "vineppo", *CONTROLS}
    curves = {name: np.array(method["curves"]) for name, method in methods.items()}
    initial = curves["exact"][:, 0]
    assert curves["exact"].shape == (2, 9) and all(
        (curve[:, 0] == initial).all() for curve in curves.values()
    )
    assert initial[0] != initial[1] and curves["exact"].max() < summary["best_return"] < 1
    assert (curves["changed"][:, -1] < initial).all() and (curves["negated"][:, -1] < initial).all()
    assert (initial + 0.1 < curves["exact"][:, -1]).all() and (
        initial + 0.05 < curves["vineppo"][:, -1]
    ).all()
    np.testing.assert_allclose(curves["doubled"], curves["exact"])
    for name, method in methods.items():
        assert method["final_return"]["mean"] == pytest.approx(curves[name][:, -1].mean())
        assert method["control"] == (name in CONTROLS)
        assert method["extra_rollouts"] == (9 * method["steps"] if name == "vineppo" else 0)
        assert method["steps"] > 8 * 2 * 8

    exact, negated = methods["exact"], methods["negated"]
    assert exact["sign_agreement"] == 1 and negated["sign_agreement"] < 0.1
    for score in "aim", "rank_correlation":
        assert (exact[score], negated[score]) == pytest.approx((1, -1))
    assert exact["network_cosine"] > 0.3 and negated["network_cosine"] == pytest.approx(
        -exact["network_cosine"]
    )
    assert exact["forecast"] == pytest.approx((1 + exact["noise"]) ** -0.5, rel=0.2)
    assert methods["constant"]["aim"] is None and methods["constant"]["forecast"] == 0
    final_returns = [method["final_return"]["mean"] for method in methods.values()]
    for score in "forecast", "network_cosine", "sign_agreement":
        expected = stats.spearmanr(
            np.round([m[score] for m in methods.values()], 9), np.round(final_returns, 9)
        )
        assert summary["spearman"][score] == pytest.approx(expected[0])

    texts = [element.text for element in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")]
    ranked_names = [text.split(". ")[1] for text in texts if ". " in text]
    assert (
        set(ranked_names) == set(methods)
        and (np.diff([curves[n][:, -1].mean() for n in ranked_names]) <= 0).all()
    )


def test_study_of_every_method_is_repeatable_with_dense_rewards(cli, tmp_path):
    arguments = {"grid_size": 3, "battery_max": 5}
    suite = fairgrid.build_suite(
        tmp_path, "robocourier", arguments, seeds=range(9), validation=1, workers=1, max_steps=9
    )
    first, second = (fairgrid.run_study(suite, seeds=1, updates=2).summary() for _ in range(2))
    assert first == second and set(first["methods"]) == {*METHODS, *CONTROLS}
    curves = {name: tuple(method["curves"][0]) for name, method in first["methods"].items()}
    assert len({curves[name] for name in METHODS}) >= len(METHODS) - 1  # RLOO is a multiple of Dr. GRPO
    # A method's curve does not depend on which others are in the study.
    output = cli("study", suite.directory, "--seeds", 1, "--updates", 2, "--baseline", "tree-grpo").stdout
    rows = [line.split() for line in output.splitlines()]
    assert ["tree-grpo", f"{curves['tree-grpo'][-1]:z.3f}"] in [row[:2] for row in rows]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "seeds must be an integer >= 1, got 0"),
        ({"group_size": 1}, "group_size must be an integer >= 2, got 1"),
        ({"baselines": ["ppo"]}, "baseline must be one of .* got 'ppo'"),
        ({"methods": {"exact": len}}, "the name of a baseline or control, got 'exact'"),
    ],
)
def test_invalid_study_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fairgrid.run_study(**options)


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(study, "StudyTrainer", lambda *arguments: pytest.fail("training started"))


@pytest.mark.usefixtures("forbid_training")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--tasks", 100_000), "lower tasks to at most 1,024"),
        (("--group-size", 100_000), "group_size=100,000"),
    ],
)
def test_oversized_batch_is_rejected_before_training(cli, options, expected):
    result = cli("study", "--seeds", 1, "--baseline", "grpo", *options)
    assert result.exit_code == 2 and expected in result.stderr


def test_oversized_state_graphs_are_rejected(monkeypatch):
    monkeypatch.setattr("fairgrid.credit.study_trainer.MAX_INPUT_ELEMENTS", 640)
    with pytest.raises(LimitError, match="tasks=2 has more than the limit of 10 states"):
        fairgrid.run_study(seeds=1, tasks=2, updates=1)


@pytest.mark.usefixtures("forbid_training")
def test_unusable_plot_path_is_rejected_before_training(cli, tmp_path):
    existing_path = tmp_path / "plot.svg"
    existing_path.write_text("original")
    for path, expected in (existing_path, "already exists"), (existing_path / "a.svg", "is not a directory"):
        result = cli("study", "--plot", path)
        assert result.exit_code == 2 and expected in result.stderr
    assert existing_path.read_text() == "original"
