"""MuJoCo models of a maze. They contain no textures, so each compiles in milliseconds.

Upstream compiles 80 copies of its wall textures into every episode's model. Here upstream's classes build a
base spec (ball, landmarks, ground and cameras) once, and each maze is added to a copy of it.
"""

import functools
import itertools
from typing import Any, NamedTuple

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import geometry, rules, upstream
from fairgrid.worlds.maze.state import get_landmark_cells

WALL_HEIGHTS = {False: 1.5, True: 0.4}  # by `good_visibility`


class ModelOptions(NamedTuple):
    """The upstream options that change the MuJoCo model."""

    good_visibility: bool = False
    top_camera: bool = False


def get_landmark_prefix(index: int) -> str:
    """Return upstream's name prefix for the elements of the landmark at `index`."""
    return f"target_{index}/" if index else "target/"


def _build_base_spec(size: int, landmark_count: int, model_options: ModelOptions) -> Any:
    """Build the MjSpec of everything except the walls and floors."""
    tasks = upstream.import_tasks()
    import mujoco

    side = size + 2
    arena = tasks.MazeWithTargetsArena(x_cells=side, y_cells=side, xy_scale=rules.CELL_SIZE, random_seed=1)
    tasks.MemoryMazeTask(
        tasks.RollingBallWithFriction(camera_height=0.3, add_ears=model_options.top_camera),
        arena,
        n_targets=landmark_count,
        target_radius=rules.LANDMARK_RADIUS,
        target_height_above_ground=0.5 if model_options.good_visibility else -rules.LANDMARK_RADIUS,
    )
    return mujoco.MjSpec.from_string(arena.mjcf_model.to_xml_string(), assets=arena.mjcf_model.get_assets())


@functools.cache
def _get_untextured_spec(size: int, model_options: ModelOptions) -> Any:
    spec = _build_base_spec(size, rules.SIZES[size].landmark_count, model_options)
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    for unused in (*spec.textures, *spec.sensors):
        spec.delete(unused)
    spec.assets = {}
    spec.memory = 2**18
    return spec


def _add_plane(spec: Any, extents: tuple[float, float], **attributes: Any) -> None:
    import mujoco

    plane, size = mujoco.mjtGeom.mjGEOM_PLANE, (*extents, rules.CELL_SIZE)
    spec.worldbody.add_geom(type=plane, size=size, contype=0, conaffinity=0, **attributes)


def _build_maze_spec(state: State, model_options: ModelOptions) -> tuple[Any, list[geometry.WallBox]]:
    spec = _get_untextured_spec(state["size"], model_options).copy()
    import mujoco

    body = spec.body("maze_body")
    boxes = geometry.make_wall_boxes(state, WALL_HEIGHTS[model_options.good_visibility])
    for box in boxes:  # group 3 is not rendered
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, pos=box.center, size=box.half_extents, group=3)
    for index, cell in enumerate(get_landmark_cells(state)):
        spec.body(get_landmark_prefix(index)).pos = (*rules.to_metres(state["size"], *cell), 0)
    return spec, boxes


def compile_physics_model(state: State, model_options: ModelOptions) -> Any:
    """Compile a model with only the geoms that the ball can collide with."""
    return _build_maze_spec(state, model_options)[0].compile()


def compile_scene_model(state: State, model_options: ModelOptions) -> tuple[Any, list[geometry.Plane]]:
    """Return a model with all of upstream's geoms, and its planes. A material has its texture's name."""
    spec, boxes = _build_maze_spec(state, model_options)
    planes = list(geometry.iter_planes(state, boxes))
    for texture, extents in dict.fromkeys((plane.texture, plane.half_extents) for plane in planes):
        spec.add_material(name=f"{texture} {extents}", texrepeat=extents)
    for center, extents, axes, texture in planes:
        _add_plane(spec, extents, pos=center, xyaxes=axes, material=f"{texture} {extents}", rgba=(1, 1, 1, 1))
    return spec.compile(), planes


def compile_asset_model() -> tuple[Any, dict[tuple[float, float], int]]:
    """Return a model with every possible texture and plane size, and the plane id of each size."""
    largest = max(rules.SIZES)
    spec = _build_base_spec(largest, len(rules.COLORS), ModelOptions())
    import mujoco

    paths = upstream.get_texture_paths()
    for name in (*(f"wall_{name}" for name in rules.WALL_TEXTURES), *geometry.FLOOR_TEXTURES):
        spec.add_texture(name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, file=paths[name])
    lengths = [cells * rules.CELL_SIZE / 2 for cells in range(1, largest + 3, 2)]
    half_heights = [height / 2 for height in WALL_HEIGHTS.values()]
    plane_sizes = list(itertools.product(lengths, lengths + half_heights))
    for extents in plane_sizes:
        _add_plane(spec, extents)
    spec.visual.quality.shadowsize = 0  # no light casts a shadow
    # The ground is plane 0.
    return spec.compile(), {extents: plane_id for plane_id, extents in enumerate(plane_sizes, 1)}
