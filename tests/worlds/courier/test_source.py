import copy
import json

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.suite.derive import derive_suite
from fairgrid.suite.tasks import compute_task_id
from fairgrid.worlds.registry import infer_world, make_source
from worlds.courier.layouts import iter_symmetries
from worlds.courier.reference import restore_reference


@pytest.fixture(scope="module")
def suite():
    return fairgrid.load_suite("robocourier")


def test_the_shipped_suite_rebuilds_to_the_same_rows(suite, tmp_path):
    assert fairgrid.build_suite(tmp_path, "robocourier", holdout="layout", workers=1).digest == suite.digest


def test_half_of_validation_needs_the_charger_and_all_of_it_can_be_delivered(suite):
    charging_count = 0
    for task in suite["validation"]:
        reference = restore_reference(task.initial_state)
        assert len(reference.solve()) == task.metadata["shortest_length"]
        without_charger = copy.copy(reference)
        without_charger.charger = None
        assert task.metadata["needs_charge"] == (without_charger.solve() is None)
        charging_count += task.metadata["needs_charge"]
    assert (charging_count, len(suite["validation"])) == (127, 256)


def test_training_has_no_mirror_or_rotation_of_a_validation_board(suite):
    def get_layout(task):
        return tuple(tuple(task.initial_state[entity]) for entity in ("pickup", "dropoff", "charger"))

    held_out = {layout for task in suite["validation"] for layout in iter_symmetries(get_layout(task), 9)}
    assert held_out.isdisjoint(map(get_layout, suite["train"]))


@pytest.mark.parametrize(
    ("arguments", "charging_count"),
    [
        ({"battery_max": 35}, 32),  # only routes between opposite corners need it
        ({"battery_max": 36}, 0),
        ({"battery_max": 3}, 32),  # nearly every uniform layout is unsolvable
        ({"grid_size": 128, "battery_max": 4}, 32),
        ({"grid_size": 40, "battery_max": 155}, 32),
        ({"grid_size": 2, "battery_max": 3}, 32),
        ({"max_steps": 29}, 0),
        ({"max_steps": 30}, 32),
        ({"max_steps": 2}, 0),
    ],
)
def test_every_seed_is_solvable_and_half_need_the_charger_if_any_can(arguments, charging_count):
    source = make_source("RoboCourier", arguments, None)
    states = [source.generate(seed) for seed in range(64)]
    assert all(2 <= len(source.world.solver.solve(state)) <= state["max_steps"] for state in states)
    assert sum(source.world.columns.get_metadata(state)["needs_charge"] for state in states) == charging_count
    for state in states:
        assert len({tuple(state[entity]) for entity in ("robot", "pickup", "dropoff", "charger")}) == 4


@pytest.mark.parametrize("arguments", [{"battery_max": 2}, {"max_steps": 1}])
def test_unsolvable_arguments_are_rejected(arguments):
    with pytest.raises(InputError, match="requires battery_max >= 3 and max_steps >= 2, got battery_max="):
        make_source("robocourier", arguments, None)


def test_numerically_equal_arguments_select_the_frozen_suite(suite):
    equivalent = {"grid_size": 10.0, "battery_max": np.int64(30), "delivery_reward": 10, "max_steps": 200}
    assert derive_suite(suite, equivalent) is suite
    zero, negative_zero = (make_source("robocourier", {"step_cost": x}, None) for x in (0, -0.0))
    assert json.dumps(zero.generate(0)) == json.dumps(negative_zero.generate(0))


def test_state_saved_with_integer_rewards_keeps_its_id(suite):
    task = suite["train"][0]
    resaved = json.loads(json.dumps(task.initial_state).replace(".0,", ","))
    assert type(resaved["delivery_reward"]) is int
    assert compute_task_id(infer_world(resaved), resaved) == task.task_id


def test_other_arguments_give_a_derived_suite_with_those_rules(suite, tmp_path, monkeypatch):
    monkeypatch.setattr("fairgrid.suite.cache.get_cache_directory", lambda: tmp_path)
    derived = derive_suite(suite, {"grid_size": 3, "battery_max": 4, "use_stay": True})
    assert derived.digest != suite.digest
    assert derived.world.actions[-1] == "stay"
    assert {task.metadata["needs_charge"] for task in derived["validation"]} == {False, True}


def test_derived_suite_keeps_a_substantial_fraction_of_charging_tasks(suite, tmp_path, monkeypatch):
    monkeypatch.setattr("fairgrid.suite.cache.get_cache_directory", lambda: tmp_path)
    validation = derive_suite(suite, {"battery_max": 31})["validation"]
    assert len(validation) > 200
    assert 0.3 < sum(task.metadata["needs_charge"] for task in validation) / len(validation) < 0.6
    trained = {suite.world.get_similarity_key(state, "layout") for state in suite["train"].states}
    assert not trained & {suite.world.get_similarity_key(state, "layout") for state in validation.states}
