"""Prints docs/reference.md from the docstrings of the public names and from the commands' help.

It fails if a public function lacks a docstring, or leaves a parameter undocumented.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import click

import fairgrid
from fairgrid.cli import main
from fairgrid.credit import methods
from fairgrid.play.accelerators.table_env import TableEnv
from fairgrid.play.dialogue.game import Game
from fairgrid.play.env import TaskEnv
from fairgrid.play.vector import VectorTaskEnv
from fairgrid.suite.snapshot import Snapshot
from fairgrid.suite.store import Suite

RETURNED_CLASSES = (Suite, TaskEnv, VectorTaskEnv, Snapshot, TableEnv)
DOCUMENTED_BASES = (Game,)  # their members are listed under their public subclass
INTERNAL_MEMBERS = {
    "bind",
    "iter_guides",
    "iter_inputs",
    "iter_episode_graphs",
    "get_search_cache",
    "step_state",
    "make_source",
    "iter_task_graphs",
    "get_node_key",
    "with_legacy_rewards",
}
INTRODUCTION = """# Reference

This page is generated from the code's docstrings. It has the [Python names](#python), the
[objects that they return](#returned-objects), the [credit methods](#credit-methods) and the
[commands](#commands).
"""
problems: list[str] = []


def list_parameters(obj: Any) -> list[inspect.Parameter]:
    """Return the parameters of a function or class, without `self` and without annotations."""
    parameters = inspect.signature(obj).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def format_signature(name: str, obj: Any) -> str:
    """Return `name` with the parameters of `obj`."""
    if isinstance(obj, property) or (isinstance(obj, type) and issubclass(obj, Exception)):
        return name
    return f"{name}{inspect.Signature(list_parameters(obj))}"


def format_docstring(name: str, obj: Any) -> str:
    """Return the Google-style docstring of `obj` as Markdown, and record what it lacks."""
    text = inspect.cleandoc(obj.__doc__ or "")
    if not text or text.startswith(f"{name}("):  # a dataclass generates such a docstring
        problems.append(f"{name} has no docstring")
    for parameter in list_parameters(obj) if inspect.isfunction(obj) else ():
        if not re.search(rf"^    [\w*, ]*\b{parameter.name}\b[\w*, ]*:", text, re.MULTILINE):
            problems.append(f"{obj.__qualname__} does not document {parameter.name}")
    text = re.sub(r"^(Returns|Yields):\n    (.*)", r"*\1:* \2", text, flags=re.MULTILINE)
    text = re.sub(r"^Args:\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(Attributes|Raises):\n", r"*\1:*\n\n", text, flags=re.MULTILINE)
    return re.sub(r"^    ([\w*, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)


def iter_entry(name: str, obj: Any, prefix: str) -> Iterator[str]:
    """Yield the paragraphs for one public name, and for the documented members of a class."""
    yield f"### {name}"
    if prefix:
        yield f"`{format_signature(prefix + name, obj)}`"
    yield format_docstring(name, obj)
    members = {}
    for owner in (*DOCUMENTED_BASES, obj) if isinstance(obj, type) else ():
        for member_name, member in vars(owner).items() if issubclass(obj, owner) else ():
            is_method = isinstance(member, classmethod | staticmethod) or inspect.isfunction(member)
            is_public = member_name[0] != "_" and member_name not in INTERNAL_MEMBERS
            if is_public and (is_method or isinstance(member, property)) and member.__doc__:
                members[member_name] = getattr(owner, member_name)
    for member_name, member in members.items():
        yield f"**`.{format_signature(member_name, member)}`** {format_docstring(member_name, member)}"


def iter_paragraphs() -> Iterator[str]:
    """Yield the paragraphs of the page."""
    yield "## Python"
    for name in sorted(fairgrid.__all__, key=str.lower):
        yield from iter_entry(name, getattr(fairgrid, name), "fairgrid.")
    yield "## Returned objects"
    for cls in RETURNED_CLASSES:
        yield from iter_entry(cls.__name__, cls, "")
    yield "## Credit methods"
    for name, function in inspect.getmembers(methods, inspect.isfunction):
        if name[0] != "_" and function.__module__.startswith(methods.__name__):
            yield from iter_entry(name, function, "fairgrid.credit.methods.")
    yield "## Commands"
    root = click.Context(main, info_name="fairgrid", terminal_width=110, max_content_width=110)
    for name in main.list_commands(root):
        context = click.Context(main.get_command(root, name), root, name)
        yield f"### fairgrid {name}\n\n```text\n{context.get_help()}\n```"


print(INTRODUCTION, "\n\n".join(iter_paragraphs()), sep="\n")
sys.exit("\n".join(problems) or 0)
