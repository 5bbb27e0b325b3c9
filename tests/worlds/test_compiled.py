"""The kernel cache is keyed by content, and a missing or corrupt entry causes only recompilation."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.kernel_cache import compute_code_hash
from fairgrid.worlds.raw_bytes import load_word

KERNEL_SOURCE = """
import numpy as np
from fairgrid.worlds.compiled import compile_inline, compile_kernel

TABLE = np.arange(5000)

def make_scale(factor):
    @compile_inline
    def scale(number, offset=0):
        return factor * number + offset
    return scale

scale = make_scale(2)

@compile_kernel
def transform(number):
    return scale(number) + TABLE[2500] - constants.OFFSET
"""
SCRIPT = """
import multiprocessing
from fairgrid.worlds.compiled import compile_kernel

@compile_kernel
def double(number):
    return 2 * number

print(double(21), double(0.25), double.stats.cache_hits.total())
multiprocessing.set_start_method("spawn")  # raises if the notice created a lock in the default context
"""
HASH_SCRIPT = """
import importlib, pathlib, fairgrid
from fairgrid.worlds.kernel_cache import KernelCache, compute_code_hash

root = pathlib.Path(fairgrid.__file__).parent
hashes = {}
for path in sorted(root.rglob("*.py")):
    if b"compile_kernel" in path.read_bytes():
        module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
        for name, value in vars(module).items():
            if isinstance(getattr(value, "_cache", None), KernelCache):
                hashes[f"{module.__name__}.{name}"] = compute_code_hash(value)
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRGRID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    return tmp_path / "cache"


def define_kernel(source=KERNEL_SOURCE, offset=2500):
    constants = ModuleType("constants")
    constants.OFFSET = offset
    namespace = {"__name__": __name__, "constants": constants}
    exec(source, namespace)
    return namespace["transform"]


def call_new_kernel():
    """Return the result of a new dispatcher, and whether it was loaded from the cache."""
    kernel = define_kernel()
    return kernel(21), bool(kernel.stats.cache_hits)


def test_a_copy_of_the_source_reuses_the_cache_and_only_a_miss_prints_one_notice(tmp_path):
    def run_script(name):
        (script := tmp_path / name / "kernels.py").parent.mkdir()
        script.write_text(SCRIPT)
        environment = os.environ | {"NUMBA_CACHE_DIR": ""}
        result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
        return result.stdout.split(), [line.split()[0] for line in result.stderr.splitlines()]

    assert run_script("first") == (["42", "0.5", "0"], ["Compiling"])
    assert run_script("second") == (["42", "0.5", "2"], [])


def test_every_kernel_has_the_same_hash_in_another_process():
    # An address in a repr, or state that compiling changes, would cause a cache miss in every process.
    compile_kernel(lambda words: load_word(words, 0))(np.zeros(1, np.int64))
    exec(HASH_SCRIPT, namespace := {})
    output = subprocess.check_output([sys.executable, "-c", HASH_SCRIPT + "print(hashes)"], text=True)
    assert ast.literal_eval(output) == namespace["hashes"]
    assert "fairgrid.worlds.grid.explore.run_bfs" in namespace["hashes"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scale(number) +", "scale(number) -"),
        ("factor * number", "factor + number"),
        ("make_scale(2)", "make_scale(3)"),
        ("make_scale(2)", "make_scale(2.0)"),
        ("offset=0", "offset=1"),
        ("np.arange(5000)", "np.arange(5000); TABLE[2500] = 0"),
        ("np.arange(5000)", "np.arange(5000).view(np.uint64)"),
        ("TABLE =", "constants.OFFSET = 0; TABLE ="),
    ],
)
def test_the_hash_changes_with_each_dependency(old, new):
    assert compute_code_hash(define_kernel(KERNEL_SOURCE.replace(old, new))) != compute_code_hash(
        define_kernel()
    )


def test_the_hash_ignores_comments_and_unrelated_code():
    edited_source = "# a comment\nUNUSED = 1\n" + KERNEL_SOURCE + "constants.UNUSED = 2\n"
    assert compute_code_hash(define_kernel(edited_source)) == compute_code_hash(define_kernel())


def test_a_changed_constant_of_another_module_recompiles():
    assert [define_kernel(offset=offset)(21) for offset in (2500, 2400)] == [42, 142]


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:5], lambda data: data.replace(b"transform", b"transfork")]
)
def test_a_corrupt_cache_is_rebuilt(cache_directory, corrupt):
    assert call_new_kernel() == (42, False)
    (path,) = (cache_directory / "kernels").iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert [call_new_kernel(), call_new_kernel()] == [(42, False), (42, True)]


def test_without_a_cache_nothing_is_written_elsewhere(cache_directory, tmp_path):
    cache_directory.write_text("not a directory")
    assert [call_new_kernel(), call_new_kernel()] == [(42, False), (42, False)]
    assert list(tmp_path.iterdir()) == [cache_directory] and not any(Path().iterdir())


def test_an_inline_function_has_one_signature_for_all_constants():
    @compile_inline
    def get_item(values, index):
        return values[index]

    @compile_kernel
    def sum_items(values, index):
        return get_item(values, 0) + get_item(values, 1) + get_item(values, index)

    assert sum_items(np.array([1, 20, 300]), 2) == 321
    assert len(get_item.signatures) == 1
    with pytest.raises(TypeError):
        get_item(np.array([1]), 0)
