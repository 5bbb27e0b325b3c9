"""Every command and function

No other benchmark uses these suites: 512 seeds of `MiniGrid-DoorKey-6x6-v0`, 8,192 of `MiniGrid-FourRooms-v0`
(19×19), and 2,048 of `BabyAI-PickupLoc-v0`. Times are in seconds, from one run. Each command is a separate
process, including start-up, whereas the functions share one process. Rows use the validation tasks unless
they say otherwise. `eval` plays each task four times with `epsilon:0.5`, and rows that need a run read that
one. A dash means that the world exceeds the operation's limit on states. `train` uses a new model and no
evaluations; its GRPO starts from its SFT. `serve` plays one random episode on each task, over 64 connections.
`publish` uploads to the tests' mock Hub, on loopback. `Endpoint` and `LocalModel` are timed above.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
from serve import time_served_split
from timing import print_section, print_table, run_process

import fairgrid
from fairgrid.errors import LimitError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from hub.stand_in import MockHubServer
from hub.users import SubprocessRunner

WORLDS = {
    "Small": "--env MiniGrid-DoorKey-6x6-v0 --max-steps 48 --seeds 0:512",
    "Large": "--env MiniGrid-FourRooms-v0 --seeds 0:8192",
    "Missions": "--env BabyAI-PickupLoc-v0 --seeds 0:2048",
}
NO_EVALUATION = "--eval-tasks 0 --exact-tasks 0"
COMMANDS = {
    "build": "build --out suite {world}",
    "verify": "verify suite",
    "verify --bfs": "verify suite --bfs",
    "select": "select suite --out again --validation 16",
    "audit": "audit suite",
    "show, a GIF": "show --suite suite --out task.gif",
    "eval": "eval suite -p epsilon:0.5 -r 4 --out run",
    "eval --exact": "eval suite -p epsilon:0.5 --exact --out exact",
    "probe": "probe suite -p random --out probe",
    "report": "report run",
    "report --table failures": "report run --table failures",
    "report --html": "report run --html page.html",
    "credit": "credit run",
    "study, GRPO, one seed": "study suite --baseline grpo --seeds 1",
    "demos, `train`": "demos demos --suite suite",
    "train, 50 SFT updates": "train suite --new-model --method sft --updates 50 {no_evaluation} -o sft",
    "train, 5 GRPO updates": "train suite --hf sft/model --method grpo --updates 5 {no_evaluation} -o grpo",
    "export": "export export --suite suite",
    "publish": "publish export someone/tasks",
    "play, to its first frame": "play suite",
}
# The CLI, patched so that the `play` window closes as soon as it waits for a key.
CLI_SCRIPT = """
import sys
if sys.argv[1] == "play":
    import pygame
    pygame.event.wait = lambda: pygame.event.Event(pygame.QUIT)
from fairgrid.cli import main
main()
"""


def make_operations(directory):
    suite = fairgrid.load_suite(directory / "suite")
    split, actions, run = suite["validation"], suite.world.actions, directory / "run"
    states, ids, cache = list(split.states), split.task_ids, {"cache_dir": directory / "cache"}
    uniform = fairgrid.ArrayPolicy(
        lambda boards: np.full((len(boards), len(actions)), 1 / len(actions)), "grid"
    )
    image_policy = fairgrid.Batched(
        lambda prompts: ["left" if prompt.png else "" for prompt in prompts], size=32
    )
    text_policy = fairgrid.Batched(lambda prompts: ["left" for _ in prompts], size=32)

    def map_states(method):
        return lambda: list(map(getattr(fairgrid.Oracle(suite), method), states))

    def iter_dialogues():
        dialogue = fairgrid.Dialogue(suite, "validation")
        for index in range(len(split)):
            dialogue.reset(index=index)
            yield dialogue.branch()

    def reset_native_envs():
        env = fairgrid.as_minigrid(fairgrid.make(suite, "validation"))
        return [env.reset(options={"index": index}) for index in range(len(split))]

    def make_step_loop(after_step, observation="view"):
        def run():
            envs = fairgrid.make_vec(suite, 1024, "validation", observation)
            envs.reset(seed=0)
            oracle = fairgrid.Oracle(suite)
            for batch in np.random.default_rng(0).integers(len(actions), size=(100, 1024)):
                envs.step(batch)
                after_step(envs, oracle)

        return run

    return {
        "load_suite, and read `train`": lambda: sum(1 for _ in fairgrid.load_suite(suite.directory)["train"]),
        "load_dataset, both splits": lambda: fairgrid.load_dataset(suite, **cache),
        "load_demonstrations": lambda: fairgrid.load_demonstrations(suite, "validation", **cache),
        "load_probes": lambda: fairgrid.load_probes(suite),
        "make, and reset": lambda: fairgrid.make(suite).reset(),
        "make_vec, 1,024 envs on `train`": lambda: fairgrid.make_vec(suite, 1024, observation="view").reset(),
        "100 steps of 1,024 envs: `text`": make_step_loop(lambda envs, _: None, "text"),
        "The same with `view` and anchors": make_step_loop(lambda envs, _: envs.anchors()),
        "The same, saved and restored": make_step_loop(lambda envs, _: envs.restore(envs.snapshot())),
        "The same with get_state": make_step_loop(lambda envs, _: envs.get_state()),
        "The same with the oracle's values": make_step_loop(
            lambda envs, oracle: oracle.batch(envs.snapshot())
        ),
        "make_jax": lambda: fairgrid.make_jax(suite, "validation"),
        "make_torch, pictures": lambda: fairgrid.make_torch(suite, "validation", "rgb"),
        "as_minigrid, and reset": reset_native_envs,
        "restore_native": lambda: list(map(fairgrid.restore_native, states)),
        "anchor_key": lambda: list(map(fairgrid.anchor_key, ids, states)),
        "parse_action, 1,000 replies": lambda: [
            fairgrid.parse_action(f"<think>{'Hmm. ' * length}</think><action>left</action>")
            for length in range(1000)
        ],
        "Dialogue.reset, branch and prompt": lambda: [
            branch.prompt().messages() for branch in iter_dialogues()
        ],
        "run_eval, reading each PNG": lambda: fairgrid.run_eval(
            suite, policy=image_policy, out=directory / "image-run"
        ),
        "run_eval, text only": lambda: fairgrid.run_eval(
            suite, policy=text_policy, prompting={"text_only": True}, out=directory / "text-run"
        ),
        "run_probe": lambda: fairgrid.run_probe(suite, policy=image_policy, out=directory / "probe-run"),
        "branch_advantages, 16 branches": lambda: fairgrid.branch_advantages(
            [next(iter_dialogues())], text_policy
        ),
        "Oracle.solution": map_states("solution"),
        "Oracle.q_values": map_states("q_values"),
        "Oracle.batch": lambda: fairgrid.Oracle(suite).batch(states),
        "Oracle.batch, an ArrayPolicy": lambda: fairgrid.Oracle(suite).batch(states, policy=uniform),
        "Oracle.tables": lambda: sum(1 for _ in fairgrid.Oracle(suite).tables("validation")),
        "Oracle.sample, 16 rollouts": lambda: fairgrid.Oracle(suite).sample("epsilon:0.5", "validation", 16),
        "Oracle.policy_gradient": lambda: fairgrid.Oracle(suite).policy_gradient(uniform, "validation"),
        "load_trajectories": lambda: fairgrid.load_trajectories(run),
        "load_policy": lambda: (
            (directory / "exact/scores.jsonl").exists() and fairgrid.load_policy(directory / "exact")
        ),
        "grade_credit": lambda: fairgrid.grade_credit(run).summary(),
        "report_rows": lambda: fairgrid.report_rows(run),
        "flat_metrics": lambda: fairgrid.flat_metrics(run),
    }


def time_command(line, **options):
    with tempfile.TemporaryFile() as errors:
        try:
            command = [sys.executable, "-c", CLI_SCRIPT, *shlex.split(line)]
            return f"{run_process(command, stderr=errors, **options).seconds:.2f}"
        except subprocess.CalledProcessError:
            errors.seek(0)
            if b"limit" not in errors.read():
                raise
            return "–"


def time_call(call):
    start = time.perf_counter()
    try:
        is_supported = call() is not False
    except LimitError:
        is_supported = False
    return f"{time.perf_counter() - start:.2f}" if is_supported else "–"


def measure_world(world):
    with tempfile.TemporaryDirectory() as directory, MockHubServer() as hub:
        env = SubprocessRunner(Path(directory), hub.url).env | {"SDL_VIDEODRIVER": "dummy"}
        commands = {
            f"fairgrid {name}": time_command(
                line.format(world=world, no_evaluation=NO_EVALUATION), cwd=directory, env=env
            )
            for name, line in COMMANDS.items()
        }
        hub.shutdown()
        commands["fairgrid serve"] = f"{time_served_split(Path(directory, 'suite')):.2f}"
        return commands | {name: time_call(call) for name, call in make_operations(Path(directory)).items()}


if __name__ == "__main__":
    datasets.disable_progress_bars()
    measure_world(WORLDS["Small"])  # two warm-up runs, for compilation and imports
    measure_world("--env BabyAI-GoToObjS4-v0 --seeds 0:256")
    columns = list(map(measure_world, WORLDS.values()))
    print_section(__doc__)
    print_table(["", *WORLDS], [(name, *(column[name] for column in columns)) for name in columns[0]])
    with tempfile.TemporaryDirectory() as out:
        export_seconds = min(
            run_process([sys.executable, "-m", "fairgrid", "export", out]).seconds for _ in range(3)
        )
    print(f"Exporting all the shipped suites takes {export_seconds:.1f} s (best of three).")
