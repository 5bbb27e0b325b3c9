"""The `datasets` loading script of the suites in `fairness/`.

On datasets 3.6: `load_dataset("minigrid.py", trust_remote_code=True)`, with a suite's name as the second
argument for any but DoorKey. Later versions run no scripts: use `fairgrid.load_dataset`.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

if __name__ == "minigrid":
    # An import of this name from the repository root means Farama's package, so load that instead.
    search_path = [entry for entry in sys.path if not Path(entry, "minigrid.py").is_file()]
    spec = importlib.machinery.PathFinder.find_spec(__name__, search_path)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("Farama's minigrid is not installed: pip install minigrid", name=__name__)
    sys.modules[__name__] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[__name__])
else:
    import datasets

    class MiniGrid(datasets.DatasetBuilder):
        """A factory for fairgrid's builder. `datasets` runs a copy of this file, and passes `base_path`."""

        def __new__(cls, config_name: str | None = None, base_path: str | None = None, **options: Any) -> Any:
            root = Path(base_path or Path(__file__).parent).absolute()
            if importlib.util.find_spec("fairgrid") is None:
                sys.path.append(str(root / "code"))
            from fairgrid.hub.builder import make_release_builder

            return make_release_builder(root, config_name, **options)
