"""The observations of upstream's wrappers, computed from an episode and its camera image."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fairgrid.worlds.maze import rendering, rules
from fairgrid.worlds.maze.episode import MujocoEpisode
from fairgrid.worlds.maze.options import MazeOptions

TARGET_KEYS = ("agent_pos", "agent_dir", "target_pos", "target_vec")  # concatenated in "target"
CONTROL_SPACE = spaces.Box(-1, 1, (2,), np.float64)


class DictBatch(dict[str, np.ndarray]):
    """Dictionary observations, batched as in Gymnasium. An integer key selects one slot's observation."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else {name: self[name][key] for name in self}


def make_space(size: int, observation: str, options: MazeOptions) -> spaces.Space[Any]:
    """Return the observation space of one slot."""

    def make_position_space(*shape: int) -> spaces.Box:
        return spaces.Box(-2 * size, 2 * size, shape, np.float64)

    if observation == "map":
        return spaces.Box(0, 255, rendering.get_map_shape(size), np.uint8)
    if observation == "target":
        return make_position_space(2 * len(TARGET_KEYS))
    image = spaces.Box(0, 255, (options.camera_resolution, options.camera_resolution, 3), np.uint8)
    if options.image_only:
        return image
    subspaces: dict[str, spaces.Space[Any]] = {
        "image": image,
        "target_color": spaces.Box(0, 1, (3,), np.float64),
    }
    if options.global_observables:
        count = rules.SIZES[size].landmark_count
        subspaces |= {key: make_position_space(2) for key in TARGET_KEYS}
        subspaces |= {key: make_position_space(count, 2) for key in ("targets_pos", "targets_vec")}
        subspaces["maze_layout"] = spaces.Box(0, 2 if options.show_path else 1, (size, size), np.uint8)
    return spaces.Dict(subspaces)


def compute_global_observables(episode: MujocoEpisode) -> dict[str, np.ndarray]:
    """Return upstream's global observables, in cells from the south-west corner inside the outer wall."""
    head, half_size = episode.data.body("walker/head_body"), episode.size / 2
    axes, landmarks = head.xmat.reshape(3, 3), episode.data.geom_xpos[episode.landmark_geom_ids]
    landmark_positions = landmarks[:, :2] / rules.CELL_SIZE + half_size
    vectors = np.array([np.dot(landmark - head.xpos, axes)[:2] for landmark in landmarks]) / rules.CELL_SIZE
    return {
        "agent_pos": head.xpos[:2] / rules.CELL_SIZE + half_size,
        "agent_dir": axes[:2, 1].copy(),
        "targets_pos": landmark_positions,
        "targets_vec": vectors,
        "target_pos": landmark_positions[episode.target].copy(),
        "target_vec": vectors[episode.target].copy(),
    }


def compute_target_vector(episode: MujocoEpisode) -> np.ndarray:
    """Return the "target" observation."""
    observables = compute_global_observables(episode)
    return np.concatenate([observables[key] for key in TARGET_KEYS])


def get_border_width(resolution: int) -> int:
    """Return the width in pixels of the border that shows the target's color."""
    return int(2 * math.sqrt(resolution // 64))


def get_border_color(name: str) -> np.ndarray:
    """Return the RGB color of the border for the landmark color `name`."""
    return (np.array(rules.COLORS[name]) / rules.COLOR_SCALE * 255 * 0.7).astype(np.uint8)


def make_observation(
    episode: MujocoEpisode, image: np.ndarray, options: MazeOptions
) -> dict[str, np.ndarray]:
    """Return upstream's observation dictionary. The border is drawn on `image` in place."""
    name = episode.colors[episode.target]
    color = np.array(rules.COLORS[name]) / rules.COLOR_SCALE
    observation = {"image": image, "target_color": color}
    if options.target_color_in_image:
        width = get_border_width(len(image))
        image[:width] = image[-width:] = image[:, :width] = image[:, -width:] = get_border_color(name)
    if options.global_observables or options.show_path:
        layout = [[cell != rules.WALL for cell in row[1:-1]] for row in episode.cells[-2:0:-1]]
        observation |= compute_global_observables(episode) | {"maze_layout": np.array(layout, np.uint8)}
    if options.show_path:
        from memory_maze import oracle

        observation = oracle.PathToTargetWrapper(None).observation(observation)
        observation = oracle.DrawMinimapWrapper(None).observation(observation)
    return observation
