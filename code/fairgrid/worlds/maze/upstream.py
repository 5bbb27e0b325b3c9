"""Loading of the maze extra's packages. Other modules import them only after `import_tasks`."""

import contextlib
import functools
import importlib
import importlib.metadata
import io
import os
from types import ModuleType

from fairgrid.errors import MissingDependencyError

# State restoration uses private hooks, and trajectories drift between MuJoCo versions.
PINNED_VERSIONS = {"memory-maze": "1.0.3", "mujoco": "4.2.0", "dm_control": "1.0.54", "labmaze": "1.0.6"}

INSTALL_COMMAND = (
    'uv venv --python 3.12 .venv-maze && uv pip install --python .venv-maze -c constraints.txt -e ".[maze]"'
)


def _create_dependency_error(cause: str) -> MissingDependencyError:
    return MissingDependencyError(
        f"{cause}. Memory Maze's MuJoCo engine, maze generation and the images of engine 'fast-v1' need the "
        "maze extra, which installs only on Python 3.12. To create that environment, run in a clone of "
        f"fairgrid:\n  {INSTALL_COMMAND}\n"
        'To play new episodes without it, pass engine="fast" (--engine fast).'
    )


def _require_package(name: str) -> None:
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise _create_dependency_error(f"the package {name} is not installed") from None
    if version != PINNED_VERSIONS[name]:
        raise _create_dependency_error(f"{name} {version} is installed, expected {PINNED_VERSIONS[name]}")


@functools.cache
def require_packages() -> None:
    """Raise unless the pinned packages are installed. None is imported, so forking stays safe."""
    for name in PINNED_VERSIONS:
        _require_package(name)


def get_texture_paths() -> dict[str, str]:
    """Return labmaze's texture files by name, such as "wall_blue". This needs neither MuJoCo nor OpenGL."""
    _require_package("labmaze")
    from labmaze import assets

    getters = {"wall": assets.get_wall_texture_paths, "floor": assets.get_floor_texture_paths}
    return {f"{kind}_{name}": path for kind in getters for name, path in getters[kind]("style_01").items()}


@functools.cache
def import_tasks() -> ModuleType:
    """Import upstream's `tasks` module, which also loads the OpenGL library that MUJOCO_GL names."""
    require_packages()
    # Single-threaded, Mesa's software renderer is faster on small images and is fork-safe.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Gym prints a deprecation notice
            return importlib.import_module("memory_maze.tasks")
    except ModuleNotFoundError as error:
        raise _create_dependency_error(f"the module {error.name} is not installed") from error
    except Exception as error:  # PyOpenGL raises various exception types for a missing library
        raise create_gl_error(error) from error


def create_gl_error(cause: Exception) -> MissingDependencyError:
    """Return the error for an OpenGL backend that failed to start with `cause`."""
    return MissingDependencyError(
        f"Memory Maze cannot start OpenGL with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({cause}). "
        "Install EGL (`apt install libegl1 libgl1 libgl1-mesa-dri`) and set MUJOCO_GL=egl, "
        "or OSMesa (`apt install libosmesa6`) and set MUJOCO_GL=osmesa"
    )
