"""The questions of a probe as a `datasets.Dataset` or a Parquet file."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import datasets
import pyarrow as pa

from fairgrid.errors import InputError
from fairgrid.evaluation import chat_columns
from fairgrid.evaluation.probes.critics import CRITIC_QUESTIONS
from fairgrid.evaluation.probes.probe_set import (
    DEFAULT_STATE_COUNT,
    IMAGE_MODALITY,
    PROBE_VERSION,
    Names,
    Probe,
    ProbeCondition,
    ProbeSet,
)
from fairgrid.hub.arrow import build_table, get_arrow_type
from fairgrid.hub.parquet import write_tables
from fairgrid.play.dialogue.prompting import PromptingLike, resolve_prompting
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.workers import iter_chunks
from fairgrid.worlds.base import EnvLike, World

_DATASET_FORMAT = 1
_ROWS_PER_TABLE = 500


def load_probes(
    suite: SuiteLike = DEFAULT_SUITE,
    *,
    ask: Names = None,
    n: int = DEFAULT_STATE_COUNT,
    modalities: Names = None,
    variants: Names = None,
    split: str | None = None,
    prompting: PromptingLike = None,
    env: EnvLike | None = None,
    revision: str | None = None,
) -> datasets.Dataset:
    """Load the questions that `run_probe` asks with the same arguments, as a dataset.

    Args:
        suite: A shipped name, a directory, a Hub id or a loaded suite.
        ask: The question names, as for `run_probe`.
        n: The number of states per question.
        modalities: "picture", "text" or (by default) both.
        variants: Any of "plain", "recoloured" and "mirrored"; by default all that the world has.
        split: "train" gives questions to train on, none of which starts in a state that `run_probe` samples.
            The default is the split that `run_probe` asks about.
        prompting: It may set `text_only`, `system_role`, `tag` and `choose`.
        env: The class that a hosted world may run, or its "FILE.py:Class".
        revision: The commit, branch or tag, when `suite` is a Hub id.

    Returns:
        One row per question, readable without fairgrid. A row has `prompt` and `completion` (chat messages),
        `images` (a PNG per state, or none for a text question; omitted if all are text), `question`,
        `modality`, `variant`, `index`, `task_id`, `state`, `choices`, `answers` (the correct choices) and,
        for the best action, `value_lost` (the regret of each choice). Critic questions add `states`,
        `actions`, `distances` and `advantage`.

    Raises:
        InputError: An argument is invalid, or the suite cannot be asked a question in `ask`.
        UnsupportedError: The world has no solver.
    """
    suite = load_suite(suite, revision=revision, env=env)
    probe_set = ProbeSet(suite, resolve_prompting(prompting), ask, n, modalities, variants, split)
    schema = _build_schema(probe_set)
    features = chat_columns.build_chat_features(schema, False)
    info = datasets.DatasetInfo(schema.metadata[b"fairgrid"].decode(), features=features)
    table = pa.concat_tables(_iter_tables(probe_set, schema)).replace_schema_metadata()
    return datasets.Dataset(table, info, datasets.NamedSplit(probe_set.split))


def write_probes(probe_set: ProbeSet, directory: Path) -> Path:
    """Write `directory/SPLIT.parquet`, and return its path."""
    if existing_path := next(directory.glob("*.parquet"), None):
        raise InputError(f"{existing_path}: already exists; remove it or choose another directory")
    path, schema = directory / f"{probe_set.split}.parquet", _build_schema(probe_set)
    write_tables(path, schema, _iter_tables(probe_set, schema))
    return path


def _get_image_column(probe_set: ProbeSet) -> chat_columns.ImageColumn:
    return "images" if IMAGE_MODALITY in probe_set.modalities else None


def _build_schema(probe_set: ProbeSet) -> pa.Schema:
    suite = probe_set.suite
    columns = {
        **dict.fromkeys(ProbeCondition._fields, pa.string()),
        "index": pa.int32(),
        "task_id": pa.string(),
        "state": get_arrow_type(suite.world.columns.state_type),
        **dict.fromkeys(("choices", "answers"), pa.list_(pa.string())),
        "value_lost": pa.list_(pa.float64()),
    }
    if any(name in CRITIC_QUESTIONS for name in probe_set.question_names):
        columns |= {
            "states": pa.list_(columns["state"]),
            "actions": pa.list_(pa.string()),
            "distances": pa.list_(pa.int32()),
            "advantage": pa.float64(),
        }
    metadata = {"format": _DATASET_FORMAT, "suite": suite.name, "digest": suite.digest}
    metadata |= {"prompt": PROBE_VERSION, "n": probe_set.state_count, **probe_set.selection}
    return chat_columns.build_chat_schema(_get_image_column(probe_set), columns, metadata)


def _iter_tables(probe_set: ProbeSet, schema: pa.Schema) -> Iterator[pa.Table]:
    def build_row(probe: Probe) -> dict[str, object]:
        case, prompt = probe.case, probe.build_prompt()
        cells = [{"bytes": image.png} for image in prompt.pictures]
        row = chat_columns.build_chat_row(
            _get_image_column(probe_set), prompt, probe.format_reply(case.answers[0]), cells
        )
        row |= probe.condition._asdict() | case._asdict()
        return row | {"index": probe.index, "value_lost": case.value_lost and case.value_lost[:-1]}

    world, states_index = probe_set.suite.world, schema.get_field_index("states")
    for probes in iter_chunks(probe_set.probes, _ROWS_PER_TABLE):
        table = build_table(world, list(map(build_row, probes)), schema, "state")
        if states_index >= 0:
            table = table.set_column(states_index, "states", _build_states_array(world, probes, schema))
        yield table


def _build_states_array(world: World, probes: Sequence[Probe], schema: pa.Schema) -> pa.Array:
    rows = [{"state": state} for probe in probes for state in probe.case.states]
    state_schema = pa.schema(map(schema.field, ("index", "state")))  # `build_table` needs a second column
    values = build_table(world, rows, state_schema, "state")["state"].combine_chunks()
    offsets = itertools.accumulate((len(probe.case.states) for probe in probes), initial=0)
    return pa.ListArray.from_arrays(list(offsets), values)
