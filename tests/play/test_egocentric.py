import io

import numpy as np
import pytest
from minigrid.wrappers import RGBImgPartialObsWrapper
from PIL import Image

import fairgrid


@pytest.mark.parametrize(("suite", "options"), [("doorkey-8x8", {}), ("multiroom", {"tile_size": 8})])
def test_egocentric_image_matches_minigrid(suite, options):
    env, rng = fairgrid.make(suite, "validation", "egocentric", **options), np.random.default_rng(0)
    image, _ = env.reset(seed=1)
    plan = [*env.world.solver.solve(env.get_state())[:-1], *rng.integers(2, size=4)]
    native = RGBImgPartialObsWrapper(fairgrid.restore_native(env.get_state()), options.get("tile_size", 56))
    assert np.array_equal(image, native.reset()[0]["image"])
    for action in plan:
        image = env.step(action)[0]
        assert np.array_equal(image, native.step(env.world.spec.native_actions[action])[0]["image"])
    assert image in env.observation_space


def test_batched_image_matches_the_image_of_the_state():
    envs = fairgrid.make_vec("doorkey-8x8", 5, observation="egocentric")
    envs.reset(seed=0)
    frames = envs.step(np.arange(5))[0]
    for frame, state in zip(frames, envs.get_state(), strict=True):
        assert np.array_equal(frame, envs.world.egocentric.draw(state))
        assert np.array_equal(frame, Image.open(io.BytesIO(envs.world.egocentric.encode_png(state))))
