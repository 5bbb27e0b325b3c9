"""Registers the Gymnasium env ids."""

from types import ModuleType

ANY_SUITE_ID = "fairgrid/Suite-v0"  # takes the suite as `suite=`
ENV_IDS = {
    "fairgrid/DoorKey-8x8-v0": "doorkey-8x8",
    "fairgrid/DoorKey-8x8-Layouts-v0": "doorkey-8x8-layouts",
    "fairgrid/DoorKey-8x8-Varied-v0": "doorkey-8x8-varied",
    "fairgrid/DoorKey-8x8-Shifts-v0": "doorkey-8x8-shifts",
    "fairgrid/DoorKey-16x16-v0": "doorkey-16x16",
    "fairgrid/LavaCrossing-v0": "lava-crossing",
    "fairgrid/MultiRoom-v0": "multiroom",
    "fairgrid/BabyAI-v0": "babyai",
    "fairgrid/BabyAI-Balrog-v0": "babyai-balrog",
    "fairgrid/RoboCourier-v0": "robocourier",
    **{f"fairgrid/MemoryMaze-{n}x{n}-v0": f"memory-maze-{n}x{n}" for n in (9, 11, 13, 15)},
    ANY_SUITE_ID: "doorkey-8x8",
}


def register_envs(gymnasium: ModuleType) -> None:
    """Register `ENV_IDS` with the imported `gymnasium` module."""
    for env_id, suite in ENV_IDS.items():
        gymnasium.register(
            env_id,
            entry_point="fairgrid.play.env:TaskEnv",
            vector_entry_point="fairgrid.play.vector:VectorTaskEnv",
            kwargs={"suite": suite},
            order_enforce=False,  # the env does this itself, without a wrapper's cost
            disable_env_checker=True,
        )
