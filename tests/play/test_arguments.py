"""Every public function rejects a `suite` argument of the wrong type. Only training takes a mixture."""

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.hub.export import export_suites

SINGLE_SUITE_FUNCTION_NAMES = ["Oracle", "load_dataset", "load_probes", "load_suite", "run_study"]
MIXTURE_FUNCTION_NAMES = [
    "Dialogue",
    "load_demonstrations",
    "make",
    "make_vec",
    pytest.param("make_jax", marks=pytest.mark.needs("jax")),
    pytest.param("make_torch", marks=pytest.mark.needs("torch")),
]
INVALID_SUITES = [["doorkey-8x8", "multiroom"], [], 0, b"doorkey-8x8", {"suite": "multiroom"}]
EXPECTED_ERROR = "suite must be .*, got "


@pytest.mark.parametrize("name", MIXTURE_FUNCTION_NAMES)
def test_a_mixture_of_the_wrong_type_is_rejected(name):
    for suite in [[], {}, 0, b"doorkey-8x8", None, [0], [["doorkey-8x8"]], {"suite": "multiroom"}]:
        with pytest.raises(InputError, match=EXPECTED_ERROR):
            getattr(fairgrid, name)(suite=suite)


@pytest.mark.parametrize("name", SINGLE_SUITE_FUNCTION_NAMES)
def test_a_suite_of_the_wrong_type_is_rejected(name):
    for suite in [*INVALID_SUITES, None]:
        with pytest.raises(InputError, match=EXPECTED_ERROR):
            getattr(fairgrid, name)(suite=suite)


@pytest.mark.parametrize("suite", INVALID_SUITES)
@pytest.mark.parametrize("name", ["run_eval", "run_probe"])
def test_a_run_rejects_a_suite_of_the_wrong_type(name, suite, tmp_path):
    with pytest.raises(InputError, match=EXPECTED_ERROR):
        getattr(fairgrid, name)(suite=suite, policy="random", out=tmp_path / "run")


@pytest.mark.parametrize("suite", INVALID_SUITES)
def test_export_rejects_a_suite_of_the_wrong_type(suite, tmp_path):
    with pytest.raises(InputError, match=EXPECTED_ERROR):
        export_suites(tmp_path / "export", suite)


@pytest.mark.parametrize("suite", INVALID_SUITES)
@pytest.mark.parametrize("name", ["load_trajectories", "grade_credit", "report_runs", "flat_metrics"])
def test_a_reader_rejects_a_suite_of_the_wrong_type(name, suite, doorkey, tmp_path):
    path = tmp_path / "episodes.jsonl"
    path.write_text(f'{{"task_id": "{doorkey["train"].task_ids[0]}", "actions": ["left"]}}\n')
    with pytest.raises(InputError, match=EXPECTED_ERROR):
        getattr(fairgrid, name)(path, suite=suite)
