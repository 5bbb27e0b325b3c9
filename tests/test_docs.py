"""Runs the manual: each page's `python` and `bash` blocks, in order, in an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hub.stand_in import MockHubServer
from hub.users import SubprocessRunner

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|bash)(?: title=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS = re.compile(r"<!-- needs: (.*?) -->")
PUBLISHES = {"dataset.md"}  # to the mock Hub


def make_script(page):
    """A block with a `title` is a file to save, not something to run."""
    lines = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for language, title, code in BLOCK.findall(page.read_text()):
        if title:
            lines.append(f"_pathlib.Path({title!r}).write_text({code!r})")
        elif language == "bash":
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
        else:
            lines.append(code)
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=pytest.mark.needs(*" ".join(NEEDS.findall(page.read_text())).split())
        )
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(make_script(page))
    with MockHubServer() as hub:
        environment = SubprocessRunner(tmp_path, hub.url).env if page.name in PUBLISHES else os.environ
        environment = environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(
            [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


def list_anchors(page):
    headings = re.findall(
        r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    links = [
        (page, page.parent / (target or page.name), anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
    ]
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert links and broken == []


def test_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in PAGES[0].read_text()] == []


def test_reference_matches_the_docstrings():
    generated = subprocess.check_output([sys.executable, "-X", "utf8", ROOT / ".ci/reference.py"]).decode()
    assert generated == (ROOT / "docs/reference.md").read_text(), "run .ci/reference.py > docs/reference.md"
