"""Generates, solves and checks candidate tasks, and records them in the journal.

Each block of seeds takes two passes. The first hashes every state. The second does the expensive work for the
lowest seed of each new state, and also checks that generation is deterministic.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from fairgrid.errors import CheckError, InputError, LimitError, UnsupportedError
from fairgrid.progress import make_progress_bar
from fairgrid.suite.journal import Journal, SeedResult
from fairgrid.suite.provenance import ABANDONED, CANDIDATE, UNDECIDED, UNREACHABLE
from fairgrid.suite.selection import make_candidate
from fairgrid.suite.tasks import Task, compute_similarity_id, make_length_metadata
from fairgrid.suite.workers import Workers, iter_chunks
from fairgrid.worlds.base import GenerationAbandonedError, ProtocolMismatchError, Source, State, World
from fairgrid.worlds.solver import Solution, Solver

_INITIAL_BLOCK_SIZE, _MAX_BLOCK_SIZE = 4096, 131_072
_THOROUGH_CHECK_COUNT, _THOROUGH_CHECK_INTERVAL = 16, 128
_MAX_INITIAL_UNSOLVABLE = 1024
_NONDETERMINISM_MESSAGE = "it gave two different states; a generator must depend on its seed alone"
_PROTOCOL_MISMATCH = ""  # a pseudo-status, never stored


def _generate_state(source: Source, seed: int) -> tuple[State | None, bytes]:
    """Return the state of `seed` and its digest; for an abandoned seed, None and a unique placeholder."""
    try:
        state = source.generate(seed)
    except GenerationAbandonedError:
        return None, b"%d" % seed
    return state, hashlib.sha256(source.world.encode_state(state)).digest()


def generate_states(source: Source, seeds: Iterable[int]) -> Iterator[tuple[World, State | None]]:
    """Yield a world that covers the seeds so far, and each seed's state (None if it is abandoned)."""
    for seed in seeds:
        try:
            state, _ = _generate_state(source, seed)
        except ProtocolMismatchError as mismatch:
            source = mismatch.source
            yield from generate_states(source, [seed])
        else:
            yield source.world, state


def _hash_seeds(source: Source, seeds: Sequence[int]) -> list[tuple[int, bytes]]:
    """Return (seed, state digest) pairs, ending with an empty digest at a protocol mismatch."""
    digests = []
    for seed in seeds:
        try:
            digests.append((seed, _generate_state(source, seed)[1]))
        except ProtocolMismatchError:
            return [*digests, (seed, b"")]
    return digests


def _solve_state(solver: Solver, state: State) -> tuple[str, Solution | None]:
    """Return the status of `state`, and its solution if it is a candidate."""
    budget = state["max_steps"] - state["step_count"]
    try:
        win = solver.best_win(state)
    except LimitError:
        if solver.always_exact:
            raise
        return UNDECIDED, None
    if win is None or not win.actions or win.lower_bound > budget:
        return UNREACHABLE, None
    return (CANDIDATE, win) if len(win.actions) <= budget else (UNDECIDED, None)


def _process_seed(source: Source, seed: int, digest: bytes, thorough: bool) -> SeedResult:
    world = source.world
    state, actual_digest = _generate_state(source, seed)
    if actual_digest != digest:
        raise UnsupportedError(_NONDETERMINISM_MESSAGE)
    if state is None:
        return SeedResult(seed, ABANDONED)
    world.validate_state(state)
    status, win = _solve_state(world.solver, state) if world.solver else (CANDIDATE, None)
    if status != CANDIDATE:
        if not world.get_outcome(state):
            source.cross_check(seed, state, None, thorough)
        return SeedResult(seed, status)
    solution, lower_bound = win or (None, None)
    source.cross_check(seed, state, solution, thorough)
    metadata = world.columns.get_metadata(state) | {
        "task_id": digest.hex(),
        "split_group_id": compute_similarity_id(world, state, "group"),
        "image_sha256": world.verifier.certify(state, solution, "cached"),
        "protocol": world.protocol,
        "seed": seed,
        **make_length_metadata(world, len(solution) if solution else None, lower_bound),
    }
    candidate = msgspec.json.encode(make_candidate(world, Task(state, metadata)))
    row = zlib.compress(world.encode_state(state) + b"\n" + msgspec.json.encode(metadata), 1)
    native_actions = bytes(world.spec.native_actions[action] for action in solution or ())
    return SeedResult(seed, status, candidate, row, native_actions)


def _process_seeds(source: Source, unique_seeds: Sequence[tuple[int, bytes, bool]]) -> list[SeedResult]:
    """Process (seed, digest, thorough) triples, stopping at the first protocol mismatch."""
    results = []
    for seed, digest, thorough in unique_seeds:
        try:
            results.append(_process_seed(source, seed, digest, thorough))
        except ProtocolMismatchError:
            return [*results, SeedResult(seed, _PROTOCOL_MISMATCH)]
        except (InputError, CheckError) as error:
            raise type(error)(f"seed {seed}: {error}") from error
    return results


def _fill_journal(source: Source, seeds: range, journal: Journal, workers: Workers) -> int | None:
    """Process all `seeds` and return None, or stop at a protocol mismatch and return its seed."""
    seen_digests: set[bytes] = set()
    last_solved_seed = journal.get_last_solved_seed()
    has_candidate = any(journal.iter_candidates())
    start, block_size = seeds.start, _INITIAL_BLOCK_SIZE
    with make_progress_bar("Generating", len(seeds), "seed") as bar:
        while block := range(start, min(start + block_size, seeds.stop)):
            start, block_size = block.stop, min(8 * block_size, _MAX_BLOCK_SIZE)
            seed_digests = journal.read_seeds(block)
            for digests in workers.map(_hash_seeds, source, iter_chunks(block[len(seed_digests) :], 256)):
                if not digests[-1][1]:
                    return digests[-1][0]
                journal.add_seeds(digests)
                seed_digests += digests
                bar.set_postfix_str(f"{seed_digests[-1][0] + 1 - seeds.start:,} hashed", refresh=False)
                bar.update(0)

            unique_seeds = []
            for seed, digest in seed_digests:
                if digest not in seen_digests and seed > last_solved_seed:
                    index = len(seen_digests)
                    thorough = index < _THOROUGH_CHECK_COUNT or index % _THOROUGH_CHECK_INTERVAL == 0
                    unique_seeds.append((seed, digest, thorough))
                seen_digests.add(digest)
            processed_count = len(seen_digests) - len(unique_seeds)
            for results in workers.map(_process_seeds, source, iter_chunks(unique_seeds, 64)):
                if results[-1].status == _PROTOCOL_MISMATCH:
                    return results[-1].seed
                journal.add_results(results)
                bar.update(results[-1].seed + 1 - seeds.start - bar.n)
                processed_count += len(results)
                has_candidate = has_candidate or any(result.candidate for result in results)
                if not has_candidate and processed_count >= _MAX_INITIAL_UNSOLVABLE:
                    raise make_unsolvable_error(journal)
            bar.update(block.stop - seeds.start - bar.n)
    return None


def make_unsolvable_error(journal: Journal) -> InputError:
    """Return the error for a journal that contains no candidate."""
    counts = Counter(status for _, status in journal.iter_seed_statuses())
    if not counts[UNREACHABLE] and not counts[UNDECIDED]:
        return InputError(f"nothing was generated: the generator abandoned all {counts[ABANDONED]:,} seeds")
    state_count, verb = counts[UNREACHABLE] + counts[UNDECIDED], "was" if counts[UNDECIDED] else "can be"
    return InputError(
        f"nothing is solvable: none of {state_count:,} distinct states {verb} won within max_steps. "
        "Check that a goal or target is reachable, or increase --max-steps"
    )


def generate_candidates(source: Source, seeds: range, journal: Journal, workers: Workers) -> Source:
    """Fill `journal` with the result of each seed, and return a source whose world covers all `seeds`."""
    for restart_seed in journal.list_restart_seeds():
        source = _extend_source(source, restart_seed)
    while (seed := _fill_journal(source, seeds, journal, workers)) is not None:
        source = _extend_source(source, seed)
        journal.restart(seed)
    return source


def _extend_source(source: Source, seed: int) -> Source:
    """Return the source with the extended protocol that `seed` requires."""
    try:
        _process_seed(source, seed, _generate_state(source, seed)[1], True)
    except ProtocolMismatchError as mismatch:
        return mismatch.source
    raise UnsupportedError(f"seed {seed}: {_NONDETERMINISM_MESSAGE}")
