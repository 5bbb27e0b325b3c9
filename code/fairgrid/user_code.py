"""Loads the object that a user names as FILE.py:NAME or MODULE:NAME. Never pass a name from a suite."""

import ast
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import operator
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from fairgrid.errors import FairgridError, InputError

_LIBRARY_PREFIXES = (sysconfig.get_path("stdlib"), str(Path(__file__).parent), "<")
_module_hashes: dict[str, str | None] = {}  # name of each imported user module -> the hash of its file
_file_hashes: dict[Path, str | None] = {}  # all files in a `LoadedObject.sha256`, even if imported lazily
_appended_directories: set[str] = set()  # the entries that this module has added to `sys.path`


class LoadedObject(NamedTuple):
    """An object from user code, and the hash of that code."""

    value: Any
    sha256: str | None  # of the file that was named and the user modules that it imports


def is_library(filename: str) -> bool:
    """Return whether `filename` belongs to the standard library, an installed package or fairgrid."""
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return is_installed or filename.startswith(_LIBRARY_PREFIXES)


def _find_user_location(error: BaseException) -> str:
    """Return "file:line" of the innermost user frame in the traceback of `error`, or ""."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def format_user_error(error: BaseException) -> str:
    """Format `error` on one line, with its file and line in the user's code."""
    location = _find_user_location(error)
    return f"{type(error).__name__}: {error}" + (f" ({location})" if location else "")


def make_user_error(context: str, error: Exception) -> InputError:
    """Return an InputError with `context`, the user's file and line, and the message of `error`."""
    parts = context, _find_user_location(error), type(error).__name__, str(error)
    return InputError(": ".join(filter(None, parts)))


@contextmanager
def wrap_user_errors(context: str) -> Iterator[None]:
    """Convert exceptions from user code to InputError, and redirect its stdout to stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except FairgridError:
        raise
    except Exception as error:
        raise make_user_error(context, error) from error


def load_object(target: str) -> LoadedObject:
    """Import the object that `target` names.

    A file in a package is imported as part of that package. The working directory is searched first, as by
    `python -m`. A module is imported again only if one of its files has changed.

    Args:
        target: "FILE.py:NAME" or "MODULE:NAME".

    Returns:
        The object and the hash of its source files.

    Raises:
        InputError: `target` is malformed, or its import fails.
    """
    location, _, name = target.rpartition(":")
    if not location or not name:
        raise InputError(f"expected FILE.py:NAME or MODULE:NAME, got {target!r}")
    module = import_module(location)
    try:
        return LoadedObject(operator.attrgetter(name)(module), hash_module_tree(module))
    except AttributeError:
        verb = "defines" if location.endswith(".py") else "has"
        raise InputError(f"{location} {verb} no {name!r}") from None


def import_module(location: str) -> ModuleType:
    """Import the module at `location`, a FILE.py path or a dotted name, as `load_object` does."""
    if not location.endswith(".py"):
        with _import_context(location, Path.cwd()):
            return importlib.import_module(location)
    file = Path(location).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"{location}: no such file")
    root = _find_import_root(file)
    top, *rest = file.relative_to(root).with_suffix("").parts
    with _import_context(location, root, file.parent):
        module = _import_top_level(root / top if rest else file, top)
        inner = [part for part in rest if part != "__init__"]
        return importlib.import_module(".".join([module.__name__, *inner]))


@functools.lru_cache(1024)
def _parse_imports(source: bytes) -> list[tuple[int, str]]:
    """Return the relative level and dotted name of each import in `source`, also those inside functions."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the module cannot be imported, so it imports nothing
        return []
    imports = []
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                imports += [(0, alias.name) for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                imports += [(level, f"{module or ''}.{alias.name}".lstrip(".")) for alias in aliases]
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                imports.append((0, name))
    return imports


def _resolve_import(importer: Path, level: int, name: str) -> Iterator[Path]:
    """Yield the source files that importing `name` from `importer` executes, without executing any."""
    parts = name.split(".")
    if level:
        directories = list(importer.parents[level - 1 : level])
    else:
        top = parts.pop(0)
        if not top or top == "__main__" or top in sys.builtin_module_names:
            return
        module = sys.modules.get(top)
        spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(top)
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin)
        directories = [Path(directory) for directory in spec.submodule_search_locations or ()]
    for directory in directories:
        yield directory / "__init__.py"
        for part in parts:
            directory = directory / part
            yield from (directory.with_name(f"{part}.py"), directory / "__init__.py")


def find_source_files(entry_files: Iterable[Path]) -> set[Path]:
    """Find the user's source files that `entry_files` import, directly or transitively.

    Args:
        entry_files: Paths of modules. An installed package counts as user code if it contains one of them.

    Returns:
        The resolved paths, with those of `entry_files`.
    """
    pending = [file.resolve() for file in entry_files]
    packages = {parent for file in pending for parent in file.parents if (parent / "__init__.py").is_file()}
    files = set(pending)
    while pending:
        importer = pending.pop()
        for level, name in _parse_imports(importer.read_bytes()) if importer.suffix == ".py" else ():
            for path in _resolve_import(importer, level, name):
                if is_library(str(path)) and packages.isdisjoint(path.parents):
                    continue
                if path.is_file() and (file := path.resolve()) not in files:
                    files.add(file)
                    pending.append(file)
    return files


def _hash_file(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None


def hash_module_tree(module: ModuleType) -> str | None:
    """Hash `module` and the user modules that it imports. Without any, this is the hash of its file."""
    file = Path(_get_module_path(module)).resolve()
    if not file.is_file():
        return None
    hashes = {path: _hash_file(path) for path in find_source_files([file])}
    _file_hashes.update(hashes)
    own_hash = hashes.pop(file)
    imported = sorted(f"{path.name}:{digest}" for path, digest in hashes.items())
    return hashlib.sha256(" ".join([str(own_hash), *imported]).encode()).hexdigest() if imported else own_hash


def get_user_modules() -> list[ModuleType]:
    """Return the imported user modules, which a remote worker may be unable to import."""
    return [sys.modules[name] for name in _module_hashes if name in sys.modules]


def _find_import_root(file: Path) -> Path:
    """Return the `sys.path` entry under which `file` has its full dotted name."""
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    if any(line.lstrip().startswith(b"from .") for line in file.read_bytes().splitlines()):
        if Path.cwd() in root.parents and all(map(str.isidentifier, root.relative_to(Path.cwd()).parts)):
            return Path.cwd()  # packages need no __init__.py
        return root.parent if root == file.parent else root
    return root


def _import_top_level(path: Path, name: str) -> ModuleType:
    """Import the module or package at `path` as `name`, or under an alias if `name` is taken."""
    if "." not in name:
        loaded = sys.modules.get(name)
        spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(name)
        paths = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if path in [Path(candidate).resolve() for candidate in paths if candidate]:
            return importlib.import_module(name)
    alias = f"fairgrid_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if alias not in sys.modules:
        file = path / "__init__.py" if path.is_dir() else path
        spec = importlib.util.spec_from_file_location(alias, file) if file.is_file() else None
        spec = spec or importlib.machinery.ModuleSpec(alias, None)
        if path.is_dir():
            spec.submodule_search_locations = [str(path)]
        module = sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            if spec.loader and file.is_file():
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return sys.modules[alias]


def _get_module_path(module: ModuleType | None) -> str:
    """Return the file of `module`, or its directory if it is a namespace package."""
    names = getattr(module, "__dict__", {})  # a lazy module would run imports in its `__getattr__`
    return names.get("__file__") or next(iter(names.get("__path__", ())), "<built in>")


def _unload_stale_modules(root: Path) -> None:
    """Unload all user modules if a file has changed or a module in `root` shadows one of them."""

    def is_shadowed(name: str, path: str) -> bool:
        spec = None if "." in name else importlib.machinery.PathFinder.find_spec(name, [str(root)])
        return spec is not None and path not in (spec.origin, *(spec.submodule_search_locations or ()))

    has_changed = {str(file): _hash_file(file) != digest for file, digest in _file_hashes.items()}
    for file in filter(has_changed.get, has_changed):
        del _file_hashes[Path(file)]
    # A lazily imported module is not yet in `_module_hashes`.
    for name, module in sys.modules.copy().items() if has_changed else ():
        path = _get_module_path(module)
        is_user_module = name != "__main__" and path in has_changed and not is_library(path)
        if is_user_module and (has_changed[path] or is_shadowed(name, path)):
            _module_hashes[name] = None
    paths = {name: _get_module_path(sys.modules[name]) for name in _module_hashes if name in sys.modules}
    is_edited = any(_hash_file(Path(path)) != _module_hashes[name] for name, path in paths.items())
    if is_edited or any(map(is_shadowed, paths, paths.values())):
        for name in _module_hashes:
            sys.modules.pop(name, None)
        _module_hashes.clear()


@contextmanager
def _import_context(location: str, root: Path, file_directory: Path | None = None) -> Iterator[None]:
    importlib.invalidate_caches()
    _unload_stale_modules(root)
    directories = list(dict.fromkeys(map(str, (root, file_directory or root, Path.cwd()))))
    previous_names, dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode
    # These remain for lazy imports and for workers: after all packages, but before earlier user directories.
    tail: list[str] = []
    while sys.path and sys.path[-1] in _appended_directories:
        tail.insert(0, sys.path.pop())
    tail = [directory for directory in dict.fromkeys([*directories, *tail]) if directory not in sys.path]
    _appended_directories.update(tail)
    sys.path[:] = [directories[0], *sys.path, *tail]
    sys.dont_write_bytecode = True  # a .pyc file could hide an edit made within the same second
    try:
        with wrap_user_errors(f"cannot import {location}"):
            yield
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
        sys.path.remove(directories[0])
        for name in sys.modules.keys() - previous_names:
            path = _get_module_path(sys.modules[name])
            if not is_library(path) and any(map(Path(path).is_relative_to, directories)):
                _module_hashes[name] = _hash_file(Path(path))
