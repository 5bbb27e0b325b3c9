import gzip
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.evaluation.trajectories.files import load_trajectories

INDEX = {"left": 0, "right": 1, "forward": 2, "pickup": 3, "toggle": 4, None: None}
NATIVE = INDEX | {"toggle": 5}


@pytest.fixture(scope="module")
def rows(doorkey):
    oracle = fairgrid.Oracle(doorkey)
    episodes = [(task.task_id, [None, *oracle.solution(task.initial_state)]) for task in doorkey["train"][:3]]
    return [
        {"task_id": task_id, "actions": actions, "credit": [step / 4 - 1 for step in range(len(actions))]}
        for task_id, actions in episodes
    ]


def write_rows(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def map_actions(rows, convert):
    return [row | {"actions": [convert(action) for action in row["actions"]]} for row in rows]


def load_rows(source, **options):
    return list(load_trajectories(source, **options).rows())


@pytest.fixture(params=["log.jsonl", "log.PARQUET"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_equivalent_encodings_load_identically(rows, path):
    assert load_rows(rows) == load_rows(write_rows(path, rows)) == rows
    assert load_rows(write_rows(path, map_actions(rows, lambda name: name and f" {name.upper()}"))) == rows
    assert (
        load_rows(
            write_rows(path, [row | {"task_id": row["task_id"][:10].upper(), "note": 1} for row in rows])
        )
        == rows
    )
    assert load_rows(write_rows(path, map_actions(rows, INDEX.get)), numbers="index") == rows
    assert (
        load_rows(
            write_rows(path, map_actions(rows, lambda name: name and float(NATIVE[name]))), numbers="native"
        )
        == rows
    )
    assert (
        load_rows(
            write_rows(path, [row | {"mine": row["credit"], "credit": "?"} for row in rows]), field="mine"
        )
        == rows
    )


def test_gzipped_file_with_bom_and_crlf_loads(rows, tmp_path):
    content = "\ufeff" + "\r\n\r\n".join(json.dumps(row, sort_keys=True) for row in rows)
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(content.encode()))
    assert load_rows(tmp_path / "log.jsonl.gz") == rows


def test_ambiguous_action_numbers_are_rejected(rows, path):
    for codes in INDEX, NATIVE:
        with pytest.raises(InputError, match="toggle is index 4 but native id 5"):
            load_rows(write_rows(path, map_actions(rows, codes.get)))
    for codes, numbers in (INDEX, "native"), (NATIVE, "index"):
        with pytest.raises(InputError, match="is not an action"):
            load_rows(write_rows(path, map_actions(rows, codes.get)), numbers=numbers)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"task_id": "f" * 64}, "unknown task"),
        ({"task_id": "0"}, "give more digits"),
        ({"task_id": None}, "null|None"),
        ({"actions": ["drop"]}, "'drop' is not one of left, right"),
        ({"actions": None}, "actions"),
        ({"actions": ["left"]}, "numbers for 1 actions"),
        ({"actions": ["left"] * 65, "credit": [0.0] * 65}, "ends with action 64, but 65 are given"),
        ({"actions": ["left"], "credit": [math.nan]}, "NaN|nan"),
        ({"actions": ["left"], "credit": [-math.inf]}, "Infinity|inf"),
        ({"actions": ["left"], "credit": [1e200]}, "not a number within"),
        ({"actions": ["left"], "credit": [None]}, "credit"),
        ({"credit": None}, "it has no `credit`"),
    ],
)
def test_error_names_the_line_or_row(cli, rows, path, change, expected_message):
    result = cli("credit", write_rows(path, [rows[0], rows[1] | change, rows[2]]))
    location = ":2: " if path.suffix == ".jsonl" else ": row 1: "
    assert result.exit_code == 2 and result.stderr.startswith(f"error: {path}{location}")
    assert any(fragment in result.stderr for fragment in expected_message.split("|"))


def test_fields_are_on_every_episode_or_none(rows):
    with pytest.raises(InputError, match="row 1: it has `credit`, but the episodes before"):
        load_rows([rows[0] | {"credit": None}, rows[1]])
    with pytest.raises(InputError, match="row 0: it has no `group`"):
        load_rows([rows[0], rows[1] | {"group": 1}])
    with pytest.raises(InputError, match="row 0: it has no `mine`"):
        load_rows(rows, field="mine")


@pytest.mark.parametrize(
    "content", [None, b"", b"task_id,actions\n", b"[]", b"\xff\xfe{\x00", b'{"task_id":']
)
def test_malformed_file_is_rejected(cli, path, content):
    if content is not None:
        path.write_bytes(content)
    result = cli("credit", path)
    assert result.exit_code == 2 and result.stderr.startswith(f"error: {path}")


def test_nan_in_an_ignored_field(rows, tmp_path):
    noisy = [row | {"kl": math.nan, "ratios": [math.inf, -math.inf], "note": "\ud83d"} for row in rows]
    assert load_rows(write_rows(tmp_path / "log.jsonl", noisy)) == rows


@pytest.mark.parametrize("indent", [None, 2])
def test_json_documents(rows, tmp_path, indent):
    path, columns = tmp_path / "log.json", {name: [row[name] for row in rows] for name in rows[0]}
    for document, expected in (
        ([row | {"kl": math.nan} for row in rows], rows),
        (columns, rows),
        (rows[0], rows[:1]),
    ):
        path.write_text("\ufeff" + json.dumps(document, indent=indent), newline="\r\n")
        assert load_rows(path) == expected
    path.write_text('[\n\n{"task_id": 1},\n}')
    with pytest.raises(InputError, match="line 4"):
        load_rows(path)


@pytest.mark.needs("pandas")
def test_data_frames_and_tables(rows, tmp_path):
    import pandas as pd

    frame = pd.DataFrame(rows)
    frame.to_json(tmp_path / "columns.json")
    stored = pd.read_parquet(write_rows(tmp_path / "log.parquet", rows))
    for table in frame, stored, frame.set_index("task_id"), frame.to_dict(), pa.Table.from_pylist(rows):
        assert load_rows(table) == rows
    assert load_rows(tmp_path / "columns.json") == rows
    assert (
        load_rows(
            pd.read_parquet(write_rows(tmp_path / "log.parquet", map_actions(rows, INDEX.get))),
            numbers="index",
        )
        == rows
    )
    for missing in math.nan, pd.NA, None:
        assert load_rows(frame.assign(group=missing).to_dict("records")) == rows
        with pytest.raises(InputError, match="row 1: it has no `group`"):
            load_rows(frame.assign(group=[3, missing, 3]).to_dict("records"))
    assert "credit" not in load_rows(frame.assign(credit=math.nan))[0]


@pytest.mark.parametrize("column", ["group", "task_id", "epoch"])
def test_partitioned_parquet(rows, tmp_path, column):
    rows = [row | {"group": number, "epoch": 9 + number} for number, row in enumerate(rows)]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "log.parquet", partition_cols=[column])
    (tmp_path / "log.parquet/_SUCCESS").touch()
    (tmp_path / "log.parquet/info.json").write_text("{}")
    assert load_rows(tmp_path / "log.parquet") == load_rows(rows)


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a run directory, and it has no Parquet"):
        load_rows(tmp_path)


def test_the_oracle_labels_what_is_graded(doorkey, rows):
    oracle = fairgrid.Oracle(doorkey)
    expected = oracle.label_all([(row["task_id"], row["actions"]) for row in rows]).advantage.tolist()
    for source in rows, pa.Table.from_pylist(rows), load_trajectories(rows):
        assert oracle.label_all(source).advantage.tolist() == expected
    assert oracle.label_all(map_actions(rows, NATIVE.get), numbers="native").advantage.tolist() == expected
    with pytest.raises(InputError, match="toggle is index 4 but native id 5"):
        oracle.label_all(map_actions(rows, NATIVE.get))
    with pytest.raises(InputError, match="load_trajectories` reads files"):
        oracle.label_all("log.jsonl")


def split_into_steps(rows, create_fields):
    return [
        {"task_id": row["task_id"], **create_fields(f"id{episode_index}", step, action)}
        for episode_index, row in enumerate(rows)
        for step, action in enumerate(row["actions"][1:])
    ]


@pytest.mark.parametrize(
    "create_fields",
    [
        lambda uid, step, action: {"traj_uid": uid, "step": step, "actions": [action]},
        lambda uid, step, action: {"traj_uid": uid, "step": step, "actions": [action], "credit": 0.5},
        lambda uid, step, action: {"traj_uid": uid, "step": step, "action": action, "credit": 0.5},
        lambda uid, step, action: {"traj_uid": uid, "step": step, "actions": action},
        lambda uid, step, action: {"traj_uid": uid, "actions": [action, action]},
        lambda uid, step, action: {"episode_id": uid, "actions": [action]},
        lambda uid, step, action: {"turn": step, "actions": [action]},
    ],
)
def test_dump_with_one_row_per_step_is_rejected(cli, doorkey, rows, path, create_fields):
    step_rows = split_into_steps(rows, create_fields)
    for command in "credit", "report":
        result = cli(command, write_rows(path, step_rows))
        assert result.exit_code == 2 and result.stderr.startswith(f"error: {path}:")
        assert "the dump has one row per step" in result.stderr
    with pytest.raises(InputError, match="one row per step"):
        fairgrid.Oracle(doorkey).label_all(step_rows)


@pytest.mark.parametrize("field", ["trajectory", "messages"])
def test_dump_with_nested_messages_is_rejected(cli, rows, path, field):
    messages = [{"role": "assistant", "content": "<action>left</action>"}]
    for command in "credit", "report":
        result = cli(
            command, write_rows(path, [{"task_id": row["task_id"], field: messages} for row in rows])
        )
        assert result.exit_code == 2 and f"nested under `{field}`" in result.stderr


def test_episode_rows_may_have_trajectory_ids_and_a_training_step(rows, path):
    episodes = [rows[0] | {"actions": ["left"], "credit": [0.0]}] * 2 + rows
    annotated = [
        row | {"traj_uid": f"id{index}", "episode_id": 0, "step": index, "trajectory": ["text"]}
        for index, row in enumerate(episodes)
    ]
    assert load_rows(write_rows(path, annotated)) == episodes
