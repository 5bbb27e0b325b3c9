import pytest
from minigrid.envs import DoorKeyEnv

import fairgrid


class InfiniteLoopEnv(DoorKeyEnv):
    def __init__(self):
        super().__init__(size=6)

    def _gen_grid(self, width, height):
        while self.np_random_seed == 3:
            self.np_random.random()
        super()._gen_grid(width, height)


class HostedInfiniteLoopEnv(InfiniteLoopEnv):
    def _reward(self):
        return 1.0


@pytest.mark.parametrize("env", [InfiniteLoopEnv, HostedInfiniteLoopEnv])
def test_generator_timeout_abandons_only_its_seed(env, tmp_path, monkeypatch):
    monkeypatch.setattr("fairgrid.worlds.grid.envs._CPU_SECONDS", 0.3)
    statuses = fairgrid.build_suite(tmp_path, env, seeds=range(6), workers=1).provenance().fates
    assert statuses.index("g") == 3 and statuses.count("g") == 1
