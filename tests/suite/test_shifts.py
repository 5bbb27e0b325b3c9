"""Each task of `doorkey-8x8-shifts` differs from its base task in exactly one factor."""

import json
from collections import Counter

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.evaluation.runs.tasks import select_task_ids
from fairgrid.suite.build import reselect_suite
from fairgrid.suite.derive import derive_suite
from fairgrid.suite.shifts import load_shift_source
from fairgrid.suite.shipped import list_shipped_suites
from fairgrid.suite.store import collect_validation_scenes
from fairgrid.suite.tasks import compute_scene_id
from fairgrid.suite.verify import verify_suite

NAME = "doorkey-8x8-shifts"
FACTORS = ("none", "color", "goal", "mirror", "transpose", "obstacles", "distractors")
EMPTY, WALL, DOOR, KEY, BALL, GOAL = 1, 2, 4, 5, 6, 8
YELLOW = 4
DIRECTION_VECTORS = [(1, 0), (0, 1), (-1, 0), (0, -1)]
CUSTOM_ARGUMENTS = {"train_factors": ["goal", "Color"], "validation_factors": ["obstacles", "color"]}


@pytest.fixture(scope="module")
def shifts():
    return fairgrid.load_suite(NAME)


@pytest.fixture(scope="module")
def pairs(shifts, doorkey):
    """The (base task, shifted task) pairs of each factor."""
    base_tasks = {task.task_id: task for task in doorkey["validation"]}
    pairs = {factor: [] for factor in FACTORS}
    for task in shifts["validation"]:
        pairs[task.metadata["factor"]].append((base_tasks[task.metadata["base_task_id"]], task))
    return pairs


@pytest.fixture(scope="module")
def custom_suite(tmp_path_factory):
    """Ten whole validation base tasks, one shift of an eleventh, and 40 training seeds."""
    directory = tmp_path_factory.mktemp("shifts") / "suite"
    return fairgrid.build_suite(directory, NAME, CUSTOM_ARGUMENTS, seeds=range(737, 808), workers=1)


def list_changed_keys(base_task, task):
    base_state, state = base_task.initial_state, task.initial_state
    return sorted(key for key in base_state | state if base_state[key] != state[key])


def list_changed_cells(base_task, task):
    """Return the (x, old triple, new triple) of each changed cell, given that only the grid changed."""
    assert list_changed_keys(base_task, task) == ["grid"]
    old, new = (np.array(each.initial_state["grid"]) for each in (base_task, task))
    return [(x, old[x, y].tolist(), new[x, y].tolist()) for x, y in np.argwhere((old != new).any(axis=2))]


def count_factors(split):
    return Counter(task.metadata["factor"] for task in split)


def test_every_base_task_has_every_factor_and_keeps_its_split_group(pairs, doorkey):
    for factor_pairs in pairs.values():
        assert sorted(base_task.task_id for base_task, _ in factor_pairs) == doorkey["validation"].task_ids
        for base_task, task in factor_pairs:
            assert task.metadata["split_group_id"] == base_task.metadata["split_group_id"]
            assert task.metadata["shortest_length"] <= task.initial_state["max_steps"] == 64
    assert all(base_task.initial_state == task.initial_state for base_task, task in pairs["none"])


def test_color_changes_only_the_key_and_the_door(pairs):
    colours = set()
    for pair in pairs["color"]:
        (_, old_key, key), (_, old_door, door) = list_changed_cells(*pair)
        assert (old_key, old_door) == ([KEY, YELLOW, 0], [DOOR, YELLOW, 2])
        assert (key, door) == ([KEY, key[1], 0], [DOOR, key[1], 2])
        colours.add(key[1])
    assert colours == {0, 1, 2, 3, 5}


def test_goal_moves_within_its_room(pairs):
    for base_task, task in pairs["goal"]:
        (x, old, new), (_, old_goal, vacated) = list_changed_cells(base_task, task)
        assert old == vacated == [EMPTY, 0, 0] and new == old_goal == [GOAL, 1, 0]
        assert x > base_task.metadata["wall_position"]


@pytest.mark.parametrize(
    ("factor", "map_cell"), [("mirror", lambda x, y: (7 - x, y)), ("transpose", lambda x, y: (y, x))]
)
def test_reflection_maps_the_board_and_the_agent(pairs, factor, map_cell):
    def get_pose(state):
        position = np.array(state["agent_pos"])
        return tuple(position), tuple(position + DIRECTION_VECTORS[state["agent_dir"]])

    for base_task, task in pairs[factor]:
        base_state, state = base_task.initial_state, task.initial_state
        assert {"grid"} <= set(list_changed_keys(base_task, task)) <= {"grid", "agent_pos", "agent_dir"}
        assert get_pose(state) == tuple(map_cell(*cell) for cell in get_pose(base_state))
        for x, y in np.ndindex(8, 8):
            new_x, new_y = map_cell(x, y)
            assert state["grid"][new_x][new_y] == base_state["grid"][x][y]


def test_obstacles_add_three_walls(pairs):
    for pair in pairs["obstacles"]:
        assert [change[1:] for change in list_changed_cells(*pair)] == [([EMPTY, 0, 0], [WALL, 5, 0])] * 3


def test_distractors_add_a_key_and_a_ball_of_other_colours(pairs):
    for pair in pairs["distractors"]:
        _, old, new = zip(*list_changed_cells(*pair), strict=True)
        assert old == ([EMPTY, 0, 0],) * 2 and sorted(triple[0] for triple in new) == [KEY, BALL]
        assert YELLOW not in [triple[1] for triple in new]


@pytest.mark.parametrize("factor", ["color", "mirror", "transpose", "distractors"])
def test_factor_preserves_the_shortest_length(pairs, factor):
    for base_task, task in pairs[factor]:
        assert task.metadata["shortest_length"] == base_task.metadata["shortest_length"]


def test_actions_and_frames_match_the_base_suite(shifts, pairs, doorkey):
    assert shifts.world.actions == doorkey.world.actions
    for base_task, task in pairs["none"]:
        assert task.metadata["image_sha256"] == base_task.metadata["image_sha256"]


def test_no_scene_leaks_into_or_out_of_the_shipped_suite(shifts, doorkey):
    suites = [fairgrid.load_suite(name) for name in list_shipped_suites() if name.startswith("doorkey-8x8")]
    assert set(shifts["train"].task_ids) < set(doorkey["train"].task_ids)
    train_scenes = {compute_scene_id(shifts.world, state) for state in shifts["train"].states}
    assert len(suites) == 4 and train_scenes.isdisjoint(collect_validation_scenes(suites))
    validation_scenes = collect_validation_scenes([shifts])
    for suite in suites:
        states = (json.loads(line)["initial_state"] for line in suite["train"].lines)
        assert validation_scenes.isdisjoint(compute_scene_id(suite.world, state) for state in states), (
            suite.name
        )


def test_generator_still_gives_the_shipped_tasks(shifts):
    source = load_shift_source({}, None)
    assert source.world.config == shifts.world.config
    assert all(
        source.generate(task.metadata["seed"]) == task.initial_state for task in shifts.candidates[::8]
    )


def test_eval_prefix_is_paired_and_has_the_base_tasks_of_the_base_suite(shifts, doorkey):
    tasks = [shifts.task(task_id) for task_id in select_task_ids(shifts["validation"], 24)]
    base_ids = select_task_ids(doorkey["validation"], 4)
    assert [task.task_id for task in tasks[::7]] == base_ids
    assert [task.metadata["base_task_id"] for task in tasks] == np.repeat(base_ids, 7)[:24].tolist()


def test_distractor_key_is_not_the_key_milestone(shifts, pairs):
    state, scorer = pairs["distractors"][0][1].initial_state, shifts.world.scorer
    assert scorer.get_milestones(state | {"carrying": [KEY, YELLOW, 0]}) == ("key",)
    assert scorer.get_milestones(state | {"carrying": [KEY, 0, 0]}) == ()


def test_key_position_column_ignores_the_distractor_key(shifts, pairs, doorkey):
    for base_task, task in pairs["distractors"]:
        expected = doorkey.world.columns.get_features(base_task.initial_state)
        assert shifts.world.columns.get_features(task.initial_state) == expected


def test_state_with_two_factors_or_no_door_is_rejected(shifts, pairs):
    state = pairs["color"][0][1].initial_state
    mirrored = state | {"grid": state["grid"][::-1], "agent_pos": [6, 1]}
    with pytest.raises(InputError, match="at most 1 factor, got mirror, color"):
        shifts.world.columns.get_metadata(mirrored)
    with pytest.raises(InputError, match="not a DoorKey state"):
        shifts.world.columns.get_metadata(state | {"grid": [state["grid"][0]] * 8})


def test_custom_suite_trains_on_some_factors_and_holds_out_others(custom_suite, shifts, doorkey):
    train, validation = custom_suite.values()
    assert count_factors(validation) == {"none": 10, "color": 10, "obstacles": 10}
    assert count_factors(train) == {"color": 20, "goal": 20}
    assert len(custom_suite.candidates) == 71  # the shift without its base task is reserved
    assert set(validation.task_ids) < set(shifts["validation"].task_ids)
    assert set(train.base_task_ids) < set(doorkey["train"].task_ids)
    result = verify_suite(custom_suite.directory, bfs=True, workers=1)
    assert result.problems == result.warnings == []


def test_later_seeds_give_each_training_task_the_other_factors():
    source = load_shift_source(CUSTOM_ARGUMENTS, None)
    rows = [source.world.columns.get_metadata(source.generate(800 + epoch * 2886)) for epoch in range(3)]
    assert [row["factor"] for row in rows] == ["color", "goal", "color"]
    assert len({row["base_task_id"] for row in rows}) == 1


def test_verify_recomputes_the_factor(custom_suite, tmp_path):
    directory = reselect_suite(custom_suite, tmp_path / "copy").directory
    assert fairgrid.load_suite(directory) == custom_suite
    path = directory / "candidates.jsonl"
    path.write_text(path.read_text().replace('"factor":"goal"', '"factor":"mirror"', 1))
    assert "factor is mirror, but the state has goal" in verify_suite(directory, workers=1).problems[0]


def test_derived_suite_keeps_whole_pairs(custom_suite):
    assert derive_suite(custom_suite, {"train_factors": ["color", "goal"]}) is custom_suite
    validation = derive_suite(custom_suite, {"max_steps": 17})["validation"]
    base_ids = {task.task_id for task in validation if task.metadata["factor"] == "none"}
    assert 0 < len(base_ids) < 10 and Counter(validation.base_task_ids) == dict.fromkeys(base_ids, 3)


@pytest.mark.parametrize("options", [{"validation": 6}, {"holdout": "layout"}])
def test_selection_that_would_break_pairs_is_rejected(custom_suite, tmp_path, options):
    with pytest.raises(InputError, match="a paired suite has a fixed split: expected validation=30"):
        reselect_suite(custom_suite, tmp_path / "suite", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--env-args", '{"train_factors": ["size"]}'], "train_factors must be one of 'none', 'color'"),
        (["--env-args", '{"validation_factors": []}'], "validation_factors must name at least one"),
        (["--env-args", '{"factors": ["goal"]}'], "'factors'"),
        (["--env-args", '{"max_steps": 30}', "--max-steps", 30], "max_steps is given twice"),
        (["--seeds", 7], "got 7 and 0"),
        (["--success", "goal"], "only to a hosted world"),
    ],
)
def test_invalid_build_is_rejected(cli, tmp_path, options, message):
    result = cli("build", "--env", NAME, "--out", tmp_path / "suite", "--workers", 1, *options)
    assert result.exit_code == 2 and message in result.output
    assert not (tmp_path / "suite").exists()
