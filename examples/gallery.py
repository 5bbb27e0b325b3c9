"""Try to freeze every id that MiniGrid registers, and write the manual's table and images.

python examples/gallery.py docs

Install "minigrid[wfc]" first, so that those ids are tried too.
"""

import contextlib
import io
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import gymnasium
import minigrid  # noqa: F401 (registers the ids)
from PIL import Image, ImageDraw

import fairgrid

SEEDS, THUMBNAIL_SIZE, CAPTION_HEIGHT, COLUMNS = range(6), 140, 16, 8
GOAL_DESCRIPTIONS = {"goal": "reach the goal", "pickup": "pick up the target", "open": "open the door"}
# A substring of an error message -> the page's explanation.
CAUSES = {
    "nothing is solvable": "It has no way to win.",
    "FileNotFoundError": "It cannot be reset: MiniGrid's package lacks the pattern image that it reads.",
    "minigrid[wfc]": "It cannot be made without `minigrid[wfc]`.",
}
PAGE = """\
# MiniGrid's registered ids

Of the {total} ids that MiniGrid {version} registers, {frozen} can be frozen:

```bash
fairgrid build --env MiniGrid-DoorKey-6x6-v0 --seeds 0:100 --out doorkey-6x6
```

`python examples/gallery.py docs` writes this page by building seeds 0:{seeds} of each id. "Tasks" counts the
distinct ones among those seeds that can be won. A length marked ≤ is that of a win that was
[not proved shortest](babyai.md).

![A task of each id that can be frozen, labelled with its id](images/minigrid-ids.png)

## In the compiled engine

| Id | Board | Win | Budget | Tasks | Shortest lengths |
|---|---|---|---|---|---|
{engine}

## Hosted

These move their obstacles at random, so they are [hosted](own-world.md#hosted-worlds): they play at
MiniGrid's own speed and have no oracle. They need no `--env`.

| Id | Board | Budget | Tasks |
|---|---|---|---|
{hosted}

## Not frozen

| Id | Why |
|---|---|
{refused}
"""


def render_contact_sheet(images, columns, side):
    rows = -(-len(images) // columns)
    contact_sheet = Image.new("RGB", (columns * (side + 8), rows * (side + CAPTION_HEIGHT + 8)), "white")
    for index, (caption, frame) in enumerate(images):
        left, top = index % columns * (side + 8) + 4, index // columns * (side + CAPTION_HEIGHT + 8) + 4
        thumbnail = Image.fromarray(frame)
        thumbnail.thumbnail((side, side), Image.Resampling.BOX)
        contact_sheet.paste(
            thumbnail, (left + (side - thumbnail.width) // 2, top + (side - thumbnail.height) // 2)
        )
        size = 9 if len(caption) > 26 else 10
        ImageDraw.Draw(contact_sheet).text(
            (left + side // 2, top + side + 3), caption, "black", anchor="ma", font_size=size
        )
    buffer = io.BytesIO()
    contact_sheet.quantize(128, dither=Image.Dither.NONE).save(buffer, "PNG", optimize=True)
    return buffer.getvalue()


def render_solution_frames():
    env = fairgrid.make(split="validation")
    frames = [("start", env.reset(options={"index": 0})[0])]
    for step, action in enumerate(env.world.solver.solve(env.get_state()), 1):
        frame, reward, *_ = env.step(action)
        if reward or env.action_names[action] in ("pickup", "toggle"):
            frames.append((f"step {step}: {env.action_names[action]}, reward {reward:.2f}", frame))
    return frames


def format_range(numbers, upper_prefix=""):
    low, high = min(numbers), max(numbers)
    return f"{upper_prefix}{high:,}" if low == high else f"{low:,}–{upper_prefix}{high:,}"


def describe_suite(suite):
    """Return the name of the suite's table, and the cells that follow the id in its row."""
    tasks = list(suite.candidates)
    state = tasks[0].initial_state
    board = f"{state['width']}×{state['height']}"
    budget = format_range([task.initial_state["max_steps"] for task in tasks])
    if suite.world.kind == "hosted":
        return "hosted", [board, budget, len(tasks)]
    solutions = suite.reference_solutions()
    longest = max(tasks, key=lambda task: len(solutions[task.task_id]))
    lengths = format_range([len(actions) for actions in solutions.values()], "" if longest.exact else "≤")
    win = "its mission" if "clauses" in state else GOAL_DESCRIPTIONS[state.get("win", "goal")]
    return "engine", [board, win, budget, len(tasks), lengths]


def main(docs):
    ids = [
        name
        for prefix in ("MiniGrid-", "BabyAI-")
        for name in sorted(gymnasium.registry)
        if name.startswith(prefix)
    ]
    tables, images = {"engine": [], "hosted": [], "refused": []}, []
    for env_id in ids:
        with tempfile.TemporaryDirectory() as directory:
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    suite = fairgrid.build_suite(directory, env_id, seeds=SEEDS, validation=0, workers=1)
            except fairgrid.FairgridError as error:
                table, cells = "refused", [next((CAUSES[key] for key in CAUSES if key in str(error)), error)]
            else:
                table, cells = describe_suite(suite)
                images.append((env_id.partition("-")[2], suite.world.draw(suite.candidates[0].initial_state)))
        tables[table].append("| " + " | ".join(map(str, [f"`{env_id}`", *cells])) + " |")
        print(tables[table][-1], flush=True)

    (docs / "images" / "minigrid-ids.png").write_bytes(render_contact_sheet(images, COLUMNS, THUMBNAIL_SIZE))
    (docs / "images" / "doorkey.png").write_bytes(render_contact_sheet(render_solution_frames(), 4, 224))
    rows = {name: "\n".join(table) for name, table in tables.items()}
    fields = {"total": len(ids), "frozen": len(images), "version": version("minigrid"), "seeds": len(SEEDS)}
    (docs / "minigrid-ids.md").write_text(PAGE.format(**fields, **rows), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
