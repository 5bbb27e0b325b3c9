"""MuJoCo rendering, through one OpenGL context that all mazes in the process share.

The context belongs to a dedicated render thread. Any thread can therefore request an image, the context of an
upstream env is never displaced, and a vector env steps one slot while the previous slot is rendered.
"""

import atexit
import functools
import importlib
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import models, rules, upstream

_MAX_GEOMS = 2000


class _RenderContext:
    """The OpenGL context and its uploaded textures. Only the render thread may use it."""

    def __init__(self) -> None:
        asset_model, self.plane_ids = models.compile_asset_model()
        import mujoco

        backend = os.environ["MUJOCO_GL"] if sys.platform != "darwin" else "cgl"
        try:
            self._gl = importlib.import_module(f"mujoco.{backend}").GLContext(1, 1)
            atexit.register(self._gl.free)  # at garbage collection, OSMesa's bindings are already unloaded
            self._gl.make_current()
            self.mjr_context = mujoco.MjrContext(asset_model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:
            raise upstream.create_gl_error(error) from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.mjr_context)
        self.textures = {asset_model.texture(index).name: index for index in range(asset_model.ntex)}
        self.scene = mujoco.MjvScene(asset_model, _MAX_GEOMS)
        self.geoms = self.scene.geoms
        self.option = mujoco.MjvOption()


# Both caches are keyed by pid: a forked child inherits the context, but not the render thread.
@functools.cache
def _get_render_thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "fairgrid-maze")


@functools.cache
def _get_render_context(pid: int) -> _RenderContext:
    return _RenderContext()


class MujocoCamera:
    """The camera of one maze."""

    def __init__(self, state: State, model_options: models.ModelOptions, resolution: int) -> None:
        self._model, self._planes = models.compile_scene_model(state, model_options)
        import mujoco

        self._mujoco = mujoco
        self._data = mujoco.MjData(self._model)
        self._colors = [landmark["color"] for landmark in state["landmarks"]]
        prefixes = map(models.get_landmark_prefix, range(len(self._colors)))
        self._materials = [self._model.material(f"{prefix}target_sphere").id for prefix in prefixes]
        self._view = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera_name = "top_camera" if model_options.top_camera else "walker/egocentric"
        self._view.fixedcamid = self._model.camera(camera_name).id
        self._viewport = mujoco.MjrRect(0, 0, resolution, resolution)
        self._plane_ids: list[int] = []

    def render_async(self, qpos: np.ndarray, hidden_landmark: int | None) -> Future[np.ndarray]:
        """Start rendering the ball at `qpos`, omitting the landmark with index `hidden_landmark`."""
        return _get_render_thread(os.getpid()).submit(self._render, qpos.copy(), hidden_landmark)

    def _render(self, qpos: np.ndarray, hidden_landmark: int | None) -> np.ndarray:
        mujoco, model, data = self._mujoco, self._model, self._data
        context = _get_render_context(os.getpid())
        if not self._plane_ids:
            self._bind_assets(context)
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        model.mat_rgba[self._materials, 3] = [index != hidden_landmark for index in range(len(self._colors))]
        mujoco.mjv_updateScene(
            model, data, context.option, None, self._view, mujoco.mjtCatBit.mjCAT_ALL, context.scene
        )
        # Planes are the first geoms of the scene. Each uses the asset model's display list for its size.
        for geom, plane_id in zip(context.geoms, self._plane_ids, strict=False):
            geom.dataid = plane_id
        mujoco.mjr_render(self._viewport, context.scene, context.mjr_context)
        pixels = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(pixels, None, self._viewport, context.mjr_context)
        return pixels[::-1].copy()

    def _bind_assets(self, context: _RenderContext) -> None:
        """Point the model's materials and planes at the resources of `context`."""
        model, color_names = self._model, list(rules.COLORS)
        names = [model.material(index).name.partition(" ")[0] for index in range(model.nmat)]
        for material, color in zip(self._materials, self._colors, strict=True):
            names[material] = f"{models.get_landmark_prefix(color_names.index(color))}target_sphere"
        rgb_role = self._mujoco.mjtTextureRole.mjTEXROLE_RGB
        model.mat_texid[:, rgb_role] = [context.textures[name] for name in names]
        self._plane_ids = [context.plane_ids[plane.half_extents] for plane in self._planes]
