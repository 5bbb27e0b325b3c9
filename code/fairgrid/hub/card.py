"""Renders the dataset card, the README.md of an export."""

import re
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
import yaml

from fairgrid.errors import InputError
from fairgrid.files import encode_pretty_json
from fairgrid.hub.arrow import get_row_schema
from fairgrid.suite.release import ExportManifest, get_table_path
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import encode_png

PREVIEW = "preview.png"

_FRONT_MATTER = re.compile(r"\A\s*---\n(.*?)\n---\n", re.DOTALL)
_DEFAULT_FRONT_MATTER = {"task_categories": ["reinforcement-learning"], "tags": ["fairgrid"]}
_HOLDOUT_DESCRIPTIONS = {
    "state": "start states: the same layouts may be in both splits, so it does not test new layouts",
    "layout": "whole layouts: none of those in validation is in training",
}
_SUITE_CARD = Template("""
# $name

Frozen tasks made with fairgrid. Each row has a start state that restores exactly, and its image.

![The first frames of the suite]($preview)

| Split | Tasks |
|---|---|
| train | $train |
| validation | $validation |

The split holds out $held_out.
No model had a part in choosing it.
$results
## Load

```python
import datasets

rows = datasets.load_dataset("OWNER/NAME", revision="SHA")
```

The columns are $columns.
`metadata.task_id` is the SHA-256 of `initial_state` as compact JSON with sorted keys.
`metadata.shortest_length` and the reference solutions in `fairness/` are for audit, never for a policy.

## Verify a download

```sh
hf download OWNER/NAME --repo-type dataset --revision SHA --local-dir dataset
cd dataset
python3.12 -m venv .venv
.venv/bin/pip install -r requirements.txt
.venv/bin/python code/restore_and_verify.py --revision SHA
```

## How it was made

The recipe, the world's settings, and the packages that generated and drew the tasks:

```json
$build_info```

`code/` is fairgrid, under the licence in `code/LICENSE`.
""")


class ResultsTable(NamedTuple):
    """The scores of replayed runs, as `build_results_table` returns them.

    Attributes:
        markdown: The table and the settings of its rows.
        suites: The name of each suite that was played, by digest.
    """

    markdown: str
    suites: Mapping[str, str]


def _format_results_section(results: ResultsTable | None) -> str:
    return f"\n## Results\n\n{results.markdown}" if results else ""


def _set_card_configs(card: str, export_manifest: ExportManifest, location: str) -> bytes:
    """Return `card` with the `configs` of its front matter replaced by those of `export_manifest`."""
    match = _FRONT_MATTER.match(card)
    try:
        front_matter: dict[str, Any] = _DEFAULT_FRONT_MATTER | (yaml.safe_load(match[1]) if match else {})
    except (yaml.YAMLError, TypeError) as error:
        raise InputError(f"{location}: its front matter is not a YAML mapping: {error}") from error
    front_matter.pop("dataset_info", None)
    front_matter["configs"] = [
        {
            "config_name": name,
            **({"default": True} if name == export_manifest.default else {}),
            "data_files": [
                {"split": split, "path": get_table_path(name, split)} for split in sizes if sizes[split]
            ],
        }
        for name, sizes in export_manifest.configs.items()
    ]
    body = card[match.end() :] if match else card
    return f"---\n{yaml.safe_dump(front_matter, sort_keys=False, allow_unicode=True)}---\n{body}".encode()


def render_release_card(
    path: Path, export_manifest: ExportManifest, results: ResultsTable | None = None
) -> bytes:
    """Return the project README at `path` as the card of a whole release."""
    text = path.read_text("utf-8-sig") + _format_results_section(results)
    return _set_card_configs(text, export_manifest, str(path))


def render_suite_card(
    suite: Suite, export_manifest: ExportManifest, results: ResultsTable | None = None
) -> bytes:
    """Return a card for one suite. It states no data licence, which is the owner's choice."""
    build_info = {
        "recipe": suite.manifest.recipe,
        "world": suite.world.config,
        "versions": suite.provenance().versions,
    }
    text = _SUITE_CARD.substitute(
        {split: f"{size:,}" for split, size in export_manifest.configs[export_manifest.default].items()},
        name=export_manifest.default,
        preview=PREVIEW,
        results=_format_results_section(results),
        held_out=_HOLDOUT_DESCRIPTIONS[suite.manifest.holdout],
        columns=", ".join(f"`{name}`" for name in get_row_schema(suite.world).names),
        build_info=encode_pretty_json(build_info).decode(),
    )
    return _set_card_configs(text, export_manifest, suite.name)


def render_preview(suite: Suite) -> bytes:
    """Return a PNG of the initial frames of the first four candidates."""
    return encode_png(np.hstack([suite.world.draw(task.initial_state) for task in suite.candidates[:4]]))
