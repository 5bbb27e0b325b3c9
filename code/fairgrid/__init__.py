"""Frozen, leak-free tasks for vision-language agents, with an exact simulator and oracle."""

import importlib

import lazy_loader
import wrapt

from fairgrid.registration import register_envs

__version__ = "0.3.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so `fairgrid --help` stays instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Our ids exist whichever of the two packages is imported first.
wrapt.register_post_import_hook(register_envs, "gymnasium")
# So does the feature type of lazy images, which rows saved by fairgrid 0.1 name. This wraps nothing.
wrapt.register_post_import_hook(lambda datasets: importlib.import_module("fairgrid.hub.image"), "datasets")
