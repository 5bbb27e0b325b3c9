import runpy

import pytest

import minigrid_fairness as fairness
from hub.users import CHECKOUT


def test_root_script_does_not_shadow_farama_minigrid(user):
    program = (
        "import minigrid, gymnasium; from minigrid.wrappers import RGBImgObsWrapper; "
        "gymnasium.make('MiniGrid-DoorKey-8x8-v0').reset(); print(minigrid.__file__)"
    )
    assert user.python("-c", program, cwd=CHECKOUT).stdout.strip().endswith("minigrid/__init__.py")


def test_scripts_builder_can_be_called_directly(checkout, tmp_path):
    make_builder = runpy.run_path(str(checkout / "minigrid.py"))["MiniGrid"]
    builder = make_builder(cache_dir=tmp_path)
    builder.download_and_prepare()
    assert builder.as_dataset("validation").num_rows == 8
    assert (
        len(list(make_builder(config_name="courier", cache_dir=tmp_path).as_streaming_dataset("validation")))
        == 4
    )
    with pytest.raises(ValueError, match="must be one of doorkey-8x8, boxes, courier"):
        make_builder(config_name="other")


def test_sample_validate_search_and_restore(doorkey):
    task = doorkey["train"][0]
    state = fairness.sample_state(387)
    assert state == task.initial_state
    path, env = fairness.shortest_path(state), fairness.restore_env(state)
    assert [env.step(action)[1] for action in path] == [0] * 15 + [1 - 0.9 * (16 / 64)]
    assert fairness.shortest_path(state | {"step_count": 48}) == path
    assert fairness.shortest_path(state | {"step_count": 49}) is None
    with pytest.raises(ValueError, match="stands on a"):
        fairness.validate_state(state | {"agent_pos": [0, 0]})
