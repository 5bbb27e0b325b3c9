import json
import os

import pytest

import fairgrid
from evaluation.runs.run_helpers import read_json_lines, read_summary
from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.runs.replay import replay_run
from fairgrid.evaluation.runs.task_ids import MAX_FILE_BYTES, resolve_task_ids


@pytest.fixture(scope="module")
def task_ids(doorkey):
    return doorkey["validation"].task_ids[10:40:10]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "template",
    [
        "{a}\n{b}\n{c}\n",
        "# losses\r\n\r\n  {c:.12} \r\n{upper}\r\n{b}  # hard, slow\r\n{b:.10}",
        "\"{a}\",\r'{b}',\r{c}",
        'run,Task_ID,cause\n"x, y",{a},cycle\n,,\nz,{b},no_op\nz,{c},detour\n',
        "run\ttask_id\n\t{a}\nx\t{b}\nx\t{c}\n",
        '{{"task_id": "{a}", "success": false}}\n{{"task_id": "{b}"}}\n{{"task_id": "{c}"}}\n',
        '[\n "{a}",\n "{b}", "{c}"\n]',
    ],
)
def test_file_layouts_select_the_same_tasks(doorkey, task_ids, tmp_path, template, encoding):
    text = template.format(**dict(zip("abc", task_ids, strict=True)), upper=task_ids[0].upper())
    (path := tmp_path / "ids").write_bytes(text.encode(encoding))
    assert resolve_task_ids(doorkey["validation"], path) == task_ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n# none\n", "ids: expected at least one task id"),
        ("{valid}\n\n{train}\n", "ids:3: unknown task"),
        ("a\n", r"ids:1: \d+ task ids start with 'a'"),
        ("{valid},{valid}\n", "ids:1: expected one id or a header"),
        ("run,task_id\nx\n", "ids:2: expected a value in the task_id column"),
    ],
)
def test_invalid_file_is_rejected_with_its_line(doorkey, task_ids, tmp_path, text, message):
    (path := tmp_path / "ids").write_text(text.format(valid=task_ids[0], train=doorkey["train"].task_ids[0]))
    with pytest.raises(InputError, match=message):
        fairgrid.run_eval(doorkey, policy="random", task_ids=path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_oversized_file_is_rejected(doorkey, tmp_path):
    (path := tmp_path / "ids").touch()
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(LimitError, match="larger than the limit"):
        resolve_task_ids(doorkey["validation"], path)


def test_whole_split_is_not_a_selection(doorkey):
    assert resolve_task_ids(doorkey["validation"], reversed(doorkey["validation"].task_ids)) is None


def test_selected_run_resumes_replays_and_reports(cli, task_ids, tmp_path):
    (path := tmp_path / "ids").write_text("\n".join(task_ids))
    arguments = "eval", "--policy", "epsilon:0.3", "--out", (out := tmp_path / "run")
    assert "not a score of the split" in cli(*arguments, "--task-ids", path, "-n", 2).stdout
    assert cli(*arguments, "--task-ids", path, "-r", 2, "--resume").exit_code == 0
    assert sorted(episode["task_id"] for episode in read_json_lines(out)) == sorted(task_ids * 2)
    assert len(fairgrid.load_trajectories(out)) == 6
    (entry,) = fairgrid.report_runs(out)["runs"]
    assert entry["complete"] and entry["task_selection"] == read_summary(out)["task_selection"] is not None
    assert "another task_ids" in cli(*arguments, "-r", 2, "--resume").stderr
    path.write_text(task_ids[0])
    assert "another task_ids" in cli(*arguments, "--task-ids", path, "-r", 2, "--resume").stderr


def test_exact_run_replays_its_selection(doorkey, task_ids, tmp_path):
    fairgrid.run_eval(doorkey, policy=lambda prompt: "left", exact=True, task_ids=task_ids, out=tmp_path)
    assert [result.task.task_id for result in replay_run(tmp_path).results] == task_ids
    settings = json.loads((path := tmp_path / "run.json").read_text())
    path.write_text(json.dumps(settings | {"task_ids": ["0" * 64]}))
    with pytest.raises(InputError, match="expected 3 task_ids in the split, got 0"):
        replay_run(tmp_path)
