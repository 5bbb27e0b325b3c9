"""Derived suites: a suite's generator rerun with other env arguments, built on demand and cached."""

import operator
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fairgrid.errors import UnsupportedError
from fairgrid.suite import provenance
from fairgrid.suite.build import build_suite, write_new_split
from fairgrid.suite.cache import load_cached_suite
from fairgrid.suite.generate import generate_states
from fairgrid.suite.inheritance import inherit_split
from fairgrid.suite.selection import BY_SCENE, Candidate, Constraints, Selection, select_split
from fairgrid.suite.shifts import is_shift_env, load_shift_source
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import Source, encode_canonical_json
from fairgrid.worlds.registry import is_built_in, make_hosted_source, make_source

_MAX_SEEDS, _COMPARED_SEED_COUNT = 4096, 32

# Arguments: the parent suite, the derived suite before splitting, its source, and its candidates.
SplitRule = Callable[[Suite, Suite, Source, list[Candidate]], Selection]


def _make_any_source(env: str, arguments: Mapping[str, Any], max_steps: int | None) -> Source:
    try:
        return make_source(env, arguments, max_steps)
    except UnsupportedError:
        if (hosted_source := make_hosted_source(env, arguments, max_steps)) is None:
            raise
        return hosted_source


def resplit_legacy_suite(suite: Suite) -> Suite:
    """Split `suite` again as fairgrid 0.1.0 did: by split group and layout only, with no constraints."""
    if suite.constraints() == Constraints() and BY_SCENE not in suite.selection():
        return suite
    size, holdout = suite.manifest.rows["validation"].count, suite.manifest.holdout
    select = partial(select_split, suite.world, size=size, holdout=holdout, by_scene=False)
    write_suite = partial(write_new_split, suite, select=select)
    return load_cached_suite(["legacy split", suite.digest], suite.name, write_suite)


def format_derived_name(parent_name: str, arguments: Mapping[str, Any]) -> str:
    """Return the name of the suite that `arguments` derive from `parent_name`."""
    return f"{parent_name} with {encode_canonical_json(arguments).decode()}" if arguments else parent_name


def _derive_shift_suite(suite: Suite, env_args: Mapping[str, Any], max_steps: int | None, name: str) -> Suite:
    """Rebuild a suite of shifts. Each shift is in the split of its base task, whatever the arguments."""
    recipe = suite.manifest.recipe
    source = load_shift_source(env_args, max_steps)
    if source.settings == load_shift_source(recipe.env_args, recipe.max_steps).settings:
        return suite
    seeds, excluded_scenes = range(*recipe.seeds)[:_MAX_SEEDS], set(suite.constraints().kept_out_scenes)

    def write_suite(directory: Path) -> None:
        with tempfile.TemporaryDirectory() as path:
            built = build_suite(path, recipe.env, env_args, seeds=seeds, max_steps=max_steps)
            stored = built.constraints()
            constraints = Constraints(
                stored.eligible_ids, sorted(excluded_scenes.union(stored.kept_out_scenes))
            )
            select = partial(select_split, built.world, size=None, holdout="state", constraints=constraints)
            write_new_split(built, directory, select)

    versions = provenance.get_package_versions(source.upstream)
    return load_cached_suite([suite.digest, recipe.seeds, source.settings, versions], name, write_suite)


def derive_suite(suite: Suite, arguments: Mapping[str, Any], split_rule: SplitRule = inherit_split) -> Suite:
    """Return the tasks that the generator of `suite` produces with other env arguments.

    The split agrees with `suite`, and with every other suite derived from it, on whether each scene is held
    out (each layout, if `suite` holds out layouts).

    Args:
        suite: The parent suite.
        arguments: Env arguments that override those of `suite`.
        split_rule: Splits the derived candidates.

    Returns:
        The derived suite, or `suite` itself if `arguments` change nothing.

    Raises:
        UnsupportedError: `suite` was not built from a built-in generator.
    """
    if not arguments:
        return suite
    if "engine" in arguments:  # another engine plays the same tasks, so nothing is built
        env_args = {key: value for key, value in arguments.items() if key != "engine"}
        return derive_suite(suite, env_args, split_rule).with_engine(arguments["engine"])
    recipe = suite.manifest.recipe
    env_args = recipe.env_args | dict(arguments)
    max_steps = None if "max_steps" in arguments else recipe.max_steps
    if is_shift_env(recipe.env):
        return _derive_shift_suite(suite, env_args, max_steps, format_derived_name(suite.name, arguments))
    if not is_built_in(recipe.env):
        raise UnsupportedError(
            f"{suite.name} was built from a user's class, which is never run from a suite; "
            "use `fairgrid build --env-args` to change its arguments"
        )
    source = _make_any_source(recipe.env, env_args, max_steps)
    parent_source = _make_any_source(recipe.env, recipe.env_args, recipe.max_steps)
    seeds = range(*recipe.seeds)[:_MAX_SEEDS]
    samples = (
        ((world.config, state) for world, state in generate_states(generator, seeds[:_COMPARED_SEED_COUNT]))
        for generator in (source, parent_source)
    )
    if all(map(operator.eq, *samples)):
        return suite

    def write_suite(directory: Path) -> None:
        with tempfile.TemporaryDirectory() as path:
            unsplit = build_suite(path, recipe.env, env_args, seeds=seeds, max_steps=max_steps, validation=0)
            write_new_split(unsplit, directory, partial(split_rule, suite, unsplit, source))

    versions = provenance.get_package_versions(source.upstream)
    inputs = [split_rule.__name__, suite.digest, recipe.env, recipe.seeds, env_args, max_steps, versions]
    return load_cached_suite(inputs, format_derived_name(suite.name, arguments), write_suite)
