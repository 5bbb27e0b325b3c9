import json

import fairgrid
from fairgrid.evaluation.runs.tasks import select_task_ids


def read_json_lines(directory, name="episodes.jsonl"):
    return [json.loads(line) for line in (directory / name).read_bytes().splitlines()]


def read_episodes_by_job(directory):
    return sorted(read_json_lines(directory), key=lambda episode: (episode["task_id"], episode["rollout"]))


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def build_winning_replies(suite, tasks):
    """Map each request (as JSON) on a shortest solution of the first `tasks` tasks to its optimal reply."""
    dialogue, replies = fairgrid.Dialogue(suite, "validation"), {}
    for task_id in select_task_ids(suite["validation"], tasks):
        dialogue.reset(task_id=task_id)
        for action in suite.world.solver.solve(dialogue.state):
            reply = f"<think>…</think><action>{suite.world.actions[action]}</action>"
            replies[json.dumps(dialogue.prompt().messages())] = reply
            dialogue.step(reply)
    return replies
