"""One episode: MuJoCo physics without upstream's wrappers, and the reward function."""

import math
from collections.abc import Sequence

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import models, rules
from fairgrid.worlds.maze.state import copy_state, find_center_landmark, get_landmark_cells
from fairgrid.worlds.maze.targets import sample_next_target

# The maximum distance between the centers of the agent and a landmark in contact, in metres.
_MAX_CONTACT_DISTANCE = 0.9
# An upper bound on the speed gained in one step: the top speed is 2 m/s, or 4 in a user-written state.
_MAX_SPEED_GAIN = 4.0


class MujocoEpisode:
    """An episode that continues from a validated state, bit for bit as upstream's env would."""

    def __init__(self, state: State, model_options: models.ModelOptions) -> None:
        self.model = models.compile_physics_model(state, model_options)
        import mujoco

        self._mujoco = mujoco
        self.data = mujoco.MjData(self.model)
        self._template = copy_state(state)
        self.size, self.cells = state["size"], tuple(state["cells"])
        self.colors = [landmark["color"] for landmark in state["landmarks"]]
        self._landmark_positions = [rules.to_metres(self.size, *cell) for cell in get_landmark_cells(state)]
        prefixes = map(models.get_landmark_prefix, range(len(self.colors)))
        self.landmark_geom_ids = [self.model.geom(f"{prefix}geom").id for prefix in prefixes]
        self._substeps, self._max_steps = state["substeps"], state["max_steps"]
        self.step_count, self.target, self.score = state["step_count"], state["target"], state["score"]
        self.hidden_landmark = find_center_landmark(state) if state["middle_touched"] else None
        self._rng_draws = state["rng_draws"]
        for name in ("qpos", "qvel", "qacc_warmstart"):
            getattr(self.data, name)[:] = state[name]
        mujoco.mj_step1(self.model, self.data)

    def get_state(self) -> State:
        return copy_state(self._template) | {
            "step_count": self.step_count,
            "target": self.target,
            "middle_touched": self.hidden_landmark is not None,
            "score": self.score,
            "qpos": self.data.qpos.tolist(),
            "qvel": self.data.qvel.tolist(),
            "qacc_warmstart": self.data.qacc_warmstart.tolist(),
            "rng_draws": self._rng_draws,
        }

    def get_outcome(self) -> int:
        return rules.compute_outcome(self.size, self.step_count, self._max_steps, self._substeps, self.score)

    def step(self, control: Sequence[float] | np.ndarray) -> float:
        """Apply the two motor controls for one step, and return the reward."""
        self.data.ctrl[:] = control
        touched = self._run_substeps()
        if self.hidden_landmark is not None:
            touched.add(self.hidden_landmark)
            self.hidden_landmark = None
        self.step_count += 1
        if self.target not in touched:
            return 0.0
        seed, count = self._template["rng_seed"], len(self._landmark_positions)
        self.target, self._rng_draws = sample_next_target(seed, self._rng_draws, count, self.target, touched)
        self.score += 1
        return 1.0

    def _run_substeps(self) -> set[int]:
        """Run the substeps and return the touched landmarks. Contacts are read only near a landmark."""
        mujoco, model, data = self._mujoco, self.model, self.data
        touched: set[int] = set()
        remaining = self._substeps
        while remaining:
            position = data.qpos[:2].tolist()
            distance = min(math.dist(position, landmark) for landmark in self._landmark_positions)
            clearance = distance - _MAX_CONTACT_DISTANCE
            max_displacement = (math.hypot(*data.qvel[:2].tolist()) + _MAX_SPEED_GAIN) * rules.TIMESTEP
            if clearance >= max_displacement:
                count = min(int(clearance / max_displacement), remaining)
                mujoco.mj_step2(model, data)
                mujoco.mj_step(model, data, count - 1)
                mujoco.mj_step1(model, data)
                remaining -= count
                continue
            count = min(8, remaining)
            contacts = set()
            for _ in range(count):
                mujoco.mj_step2(model, data)
                mujoco.mj_step1(model, data)
                contacts.update(data.contact.geom.ravel().tolist())
            touched.update(index for index, geom in enumerate(self.landmark_geom_ids) if geom in contacts)
            remaining -= count
        return touched
