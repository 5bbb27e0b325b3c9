"""A SQLite journal of a build's progress, from which an interrupted build resumes."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from fairgrid.errors import InputError
from fairgrid.suite.provenance import compute_code_digest
from fairgrid.suite.selection import Candidate
from fairgrid.suite.tasks import EncodedTask

_CANDIDATE_DECODER = msgspec.json.Decoder(Candidate)


class SeedResult(NamedTuple):
    """The result for the lowest seed that gives a state."""

    seed: int
    status: str  # a letter of `provenance.STATUS_NAMES`; only a candidate has the fields below
    candidate: bytes | None = None  # a Candidate as JSON
    row: bytes | None = None  # compressed JSON of the state and metadata
    solution: bytes | None = None  # native action ids


class Journal:
    """The journal at `path` of the build identified by `job_key`. Another build's journal is rejected."""

    def __init__(self, path: Path, job_key: str) -> None:
        self._path, is_new = path, not path.exists()
        self._db = sqlite3.connect(path, timeout=0)
        self._db.executescript(
            """
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS job (identity TEXT);
            """
        )
        with self._db:
            self._db.execute("INSERT INTO job SELECT ? WHERE NOT EXISTS (SELECT * FROM job)", (job_key,))
        if (stored_key := self._db.execute("SELECT identity FROM job").fetchone()[0]) != job_key:
            self._db.close()
            raise InputError(
                f"{path.parent} contains an unfinished build with other inputs: {stored_key}. "
                "Rerun that build to finish it, or delete the directory"
            )
        code_version = int(compute_code_digest()[:7], 16) + 1
        if self._db.execute("PRAGMA user_version").fetchone()[0] != code_version:  # new, or from other code
            self._db.executescript(
                f"""
                BEGIN;
                DROP TABLE IF EXISTS restart_seeds;
                DROP TABLE IF EXISTS seeds;
                DROP TABLE IF EXISTS solved;
                CREATE TABLE restart_seeds (seed INTEGER);
                CREATE TABLE seeds (seed INTEGER PRIMARY KEY, digest BLOB);
                CREATE TABLE solved (seed INTEGER PRIMARY KEY, status, candidate, row, solution);
                PRAGMA user_version = {code_version};
                COMMIT;
                """
            )

        self._unused_change_count = self._db.total_changes if is_new else None

    def close(self) -> None:
        """Close the database, and delete it if this object created it and recorded nothing."""
        is_unused = self._db.total_changes == self._unused_change_count
        self._db.close()
        if is_unused:
            self._path.unlink(missing_ok=True)

    def list_restart_seeds(self) -> list[int]:
        """Return the seeds that required an extended protocol, in order."""
        return [seed for (seed,) in self._db.execute("SELECT seed FROM restart_seeds ORDER BY rowid")]

    def restart(self, seed: int) -> None:
        """Discard all results, because `seed` requires an extended protocol."""
        with self._db:
            self._db.execute("INSERT INTO restart_seeds VALUES (?)", (seed,))
            self._db.execute("DELETE FROM seeds")
            self._db.execute("DELETE FROM solved")

    def add_seeds(self, digests: Iterable[tuple[int, bytes]]) -> None:
        with self._db:
            self._db.executemany("INSERT INTO seeds VALUES (?, ?)", digests)

    def add_results(self, results: Iterable[SeedResult]) -> None:
        with self._db:
            self._db.executemany("INSERT INTO solved VALUES (?, ?, ?, ?, ?)", results)

    def read_seeds(self, block: range) -> list[tuple[int, bytes]]:
        """Return the recorded (seed, state digest) pairs within `block`."""
        query = "SELECT seed, digest FROM seeds WHERE seed >= ? AND seed < ? ORDER BY seed"
        return self._db.execute(query, (block.start, block.stop)).fetchall()

    def get_last_solved_seed(self) -> int:
        return self._db.execute("SELECT coalesce(max(seed), -1) FROM solved").fetchone()[0]

    def iter_seed_statuses(self) -> Iterator[tuple[int, str]]:
        return self._db.execute("SELECT seed, status FROM solved")

    def iter_candidates(self) -> Iterator[Candidate]:
        rows = self._db.execute("SELECT candidate FROM solved WHERE candidate NOT NULL")
        return (_CANDIDATE_DECODER.decode(encoded) for (encoded,) in rows)

    def read_task(self, candidate: Candidate) -> EncodedTask:
        query = "SELECT row, solution FROM solved WHERE seed = ?"
        row, solution = self._db.execute(query, (candidate.seed,)).fetchone()
        encoded_state, metadata = zlib.decompress(row).split(b"\n")
        return encoded_state, msgspec.json.decode(metadata), solution
