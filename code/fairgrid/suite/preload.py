"""The modules that the fork server imports once for all workers.

None of these may start a thread, as pyarrow and torch do. OpenBLAS joins its threads before a fork.
"""

import importlib

from fairgrid.gc_control import disable_gc

with disable_gc():  # collections are a fifth of the import time
    for _name in ("suite.generate", "suite.verify", "worlds.grid.native", "worlds.grid.world"):
        importlib.import_module(f"fairgrid.{_name}")
