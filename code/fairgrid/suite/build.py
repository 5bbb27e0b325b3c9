"""Builds a suite from seeds, or splits an existing suite again."""

import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, get_args

import msgspec

from fairgrid.errors import FairgridError, InputError, LimitError, UnsupportedError
from fairgrid.progress import print_notice
from fairgrid.suite import provenance
from fairgrid.suite.checksums import compute_file_sha256
from fairgrid.suite.generate import generate_candidates, make_unsolvable_error
from fairgrid.suite.journal import Journal
from fairgrid.suite.manifest import BuildInputs, Holdout
from fairgrid.suite.selection import Candidate, Constraints, Selection, make_candidate, select_split
from fairgrid.suite.shifts import is_shift_env, load_shift_source, make_paired_constraints
from fairgrid.suite.store import Suite, collect_validation_scenes
from fairgrid.suite.tasks import EncodedTask, select_known_metadata
from fairgrid.suite.workers import Workers
from fairgrid.suite.writer import lock_staging_directory, write_suite
from fairgrid.user_code import find_source_files
from fairgrid.validation import validate_choice, validate_int
from fairgrid.worlds.base import EnvLike, PairedSource, Source, SuccessRule
from fairgrid.worlds.registry import make_hosted_source, make_source

RELEASE_ENV, RELEASE_MAX_STEPS, RELEASE_SEEDS = "MiniGrid-DoorKey-8x8-v0", 64, range(4096)
MAX_SEEDS = 10_000_000


def _make_build_inputs(
    env: EnvLike, env_args: Mapping[str, Any], seeds: range, max_steps: int | None
) -> BuildInputs:
    if not isinstance(seeds, range) or seeds.step != 1 or not 0 <= seeds.start < seeds.stop < 2**63:
        raise InputError(f"seeds must be a non-empty range with start >= 0 and step 1, got {seeds!r}")
    if len(seeds) > MAX_SEEDS:
        raise LimitError(f"len(seeds) must be within the limit of {MAX_SEEDS:,}, got {len(seeds):,}")
    max_steps = None if max_steps is None else validate_int("max_steps", max_steps, start=1)
    # Record only the file name: a path would make the suite's bytes depend on the machine.
    name = (Path(env).name if ".py:" in env else env) if isinstance(env, str) else _get_class_name(env)
    arguments = msgspec.json.decode(msgspec.json.encode(env_args, enc_hook=_get_class_name))
    return BuildInputs(name, arguments, (seeds.start, seeds.stop), max_steps)


def _get_class_name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _make_engine_source(
    env: EnvLike, env_args: Mapping[str, Any], max_steps: int | None, success: SuccessRule | None
) -> Source:
    """Return the source of `env`. Raises UnsupportedError if it must be hosted instead."""
    if success:
        raise UnsupportedError(f"success={success!r} applies only to a hosted world")
    return (
        load_shift_source(env_args, max_steps) if is_shift_env(env) else make_source(env, env_args, max_steps)
    )


def _make_constraints(
    source: Source, candidates: Sequence[Candidate], keep_out: Sequence[Suite]
) -> Constraints:
    excluded_scenes = collect_validation_scenes(keep_out)
    if isinstance(source, PairedSource):
        return make_paired_constraints(source, candidates, excluded_scenes)
    return Constraints(kept_out_scenes=sorted(excluded_scenes))


def _make_job_key(env: EnvLike, inputs: BuildInputs, success: SuccessRule | None, source: Source) -> str:
    """Return a key of everything that a journal's results depend on, apart from fairgrid's own code."""
    paths = [Path(env.rpartition(":")[0]).expanduser()] if isinstance(env, str) and ".py:" in env else []
    code = sorted(map(compute_file_sha256, find_source_files(paths))), source.world.code_sha256, success
    versions = provenance.get_package_versions(source.upstream)
    return msgspec.json.encode([inputs, code, versions], order="sorted").decode()


def build_suite(
    out: str | os.PathLike[str],
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    *,
    seeds: range = RELEASE_SEEDS,
    max_steps: int | None = None,
    success: SuccessRule | None = None,
    validation: int | None = None,
    holdout: Holdout = "state",
    keep_out: Sequence[Suite] = (),
    compress: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    tell: Callable[[str], object] | None = None,
) -> Suite:
    """Generate, solve, check and split a suite. The defaults reproduce the DoorKey release.

    An interrupted build resumes from its journal. The output does not depend on interruptions or on the
    number of workers. An env that the engine cannot model becomes a hosted world.

    Args:
        out: A new or empty output directory.
        env: A registered id, "FILE.py:Class", "module:Class", a class, or a function that returns an env.
        env_args: Keyword arguments for the env.
        seeds: The seeds to generate from. Seeds that give the same state become one task.
        max_steps: The step limit of an episode. The default is the env's own.
        success: Which terminated episodes are successes: those that end on a "goal", those that complete
            MiniGrid's "mission", or those whose last step has a positive "reward". Setting it makes the world
            hosted. By default the rule is inferred, and an env for which it is ambiguous is rejected.
        validation: The number of tasks to hold out. The default is 256 or a tenth of the tasks, whichever is
            smaller. It is reduced further, possibly to 0, if the tasks have only a few distinct scenes.
        holdout: What is excluded from training: the scenes of the validation tasks ("state"), or their whole
            "layout".
        keep_out: Loaded suites whose validation scenes are excluded from this suite's training split.
        compress: Whether to gzip the row files.
        workers: The number of processes. The default is one per core.
        scheduler: The address of a Dask scheduler to use instead of local processes.
        tell: A callback for each notice, such as that the env is hosted or that nothing is held out. By
            default notices are printed to standard error.

    Returns:
        The new suite.

    Raises:
        InputError: An argument is invalid, `out` contains other files, or too few tasks are solvable.
        UnsupportedError: The env can be neither modelled by the engine nor hosted.
        FairgridError: The journal cannot be written, or a worker fails.
    """
    env_args = dict(env_args or {})
    if env is None:
        env = RELEASE_ENV
        if max_steps is None and "max_steps" not in env_args:
            max_steps = RELEASE_MAX_STEPS
    holdout = validate_choice("holdout", holdout, get_args(Holdout))
    validation = None if validation is None else validate_int("validation", validation)
    success = validate_choice("success", success, (*get_args(SuccessRule), None))
    if isinstance(keep_out, str) or not all(isinstance(other, Suite) for other in keep_out):
        raise InputError(f"keep_out must be a list of suites from `load_suite`, got {keep_out!r:.80}")
    inputs, pool = _make_build_inputs(env, env_args, seeds, max_steps), Workers(workers, scheduler)

    def generate_and_write(source: Source, journal_path: Path) -> Source:
        with closing(Journal(journal_path, _make_job_key(env, inputs, success, source))) as journal:
            source = generate_candidates(source, seeds, journal, pool)
            if not (candidates := sorted(journal.iter_candidates())):
                raise make_unsolvable_error(journal)
            world, directory = source.world, journal_path.parent
            record = provenance.make_provenance(seeds, journal.iter_seed_statuses(), source.upstream)
            constraints = _make_constraints(source, candidates, keep_out)
            selection = select_split(world, candidates, validation, holdout, constraints)
            write_suite(directory, world, inputs, selection, compress, journal.read_task, record)
        return source

    notices = []
    try:
        with lock_staging_directory(Path(out), inputs) as staging_directory:
            try:
                source = _make_engine_source(env, env_args, inputs.max_steps, success)
                generate_and_write(source, staging_directory / "seeds.sqlite")
                hosted_source = None
            except UnsupportedError as error:  # raised immediately, or by a later seed's cross-check
                if is_shift_env(env) or not (
                    hosted_source := make_hosted_source(env, env_args, inputs.max_steps, success)
                ):
                    raise
                notices.append(f"The engine cannot model this env ({error}).")
            if hosted_source:  # a separate journal, so that a resumed build never mixes two sources
                hosted_source = generate_and_write(hosted_source, staging_directory / "hosted-seeds.sqlite")
                notices.append(hosted_source.hosting_notice)
    except sqlite3.Error as error:
        raise FairgridError(f"{out}: cannot write the build journal: {error}") from error
    suite = Suite(Path(out))
    if validation is None and not suite.manifest.rows["validation"].count:
        notices.append(
            "Nothing is held out: the seeds give too few distinct scenes for a validation split. "
            "Scores will be on the training tasks."
        )
    for notice in notices:
        (tell or print_notice)(notice)
    return suite if suite.world.spec.is_runnable else suite.with_env(env)


def reselect_suite(
    suite: Suite,
    out: str | os.PathLike[str],
    validation: int | None = None,
    holdout: Holdout | None = None,
    keep_out: Sequence[Suite] = (),
) -> Suite:
    """Split the candidates of `suite` again into `out`, without running its generator.

    `validation` and `holdout` default to those of `suite`. The scenes that `suite` excludes from training
    stay excluded, in addition to the validation scenes of `keep_out`.

    Returns:
        The new suite.
    """
    size = suite.manifest.rows["validation"].count if validation is None else validation
    size, stored = validate_int("validation", size), suite.constraints()
    holdout = validate_choice("holdout", holdout or suite.manifest.holdout, get_args(Holdout))
    excluded_scenes = collect_validation_scenes(keep_out).union(stored.kept_out_scenes)
    constraints = Constraints(stored.eligible_ids, sorted(excluded_scenes))
    select = partial(select_split, suite.world, size=size, holdout=holdout, constraints=constraints)
    return write_new_split(suite, Path(out), select)


def write_new_split(suite: Suite, out: Path, select: Callable[[list[Candidate]], Selection]) -> Suite:
    """Write the candidates of `suite` to `out` with the split that `select` returns, and open the result."""
    manifest, world = suite.manifest, suite.world
    solutions, record = suite.reference_solutions(), suite.provenance()

    def read_task(candidate: Candidate) -> EncodedTask:
        task = suite.task(candidate.task_id)
        solution = [world.spec.native_actions[action] for action in solutions.get(task.task_id, ())]
        return world.encode_state(task.initial_state), select_known_metadata(world, task.metadata), solution

    with lock_staging_directory(out, manifest.recipe) as directory:
        selection = select([make_candidate(world, task) for task in suite.candidates])
        write_suite(directory, world, manifest.recipe, selection, manifest.compressed, read_task, record)
    return Suite(out)
