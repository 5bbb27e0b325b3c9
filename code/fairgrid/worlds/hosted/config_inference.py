"""Infers a hosted world's config by playing its class on a few seeds before a build."""

import functools
import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from fairgrid.errors import FairgridError, LimitError, UnsupportedError
from fairgrid.worlds.base import SUCCESS, TERMINATED, GenerationAbandonedError
from fairgrid.worlds.hosted import samples
from fairgrid.worlds.hosted.explorer import StochasticStepError
from fairgrid.worlds.hosted.host import Host, HostCheckpoint, get_front_object
from fairgrid.worlds.hosted.layers import find_owners
from fairgrid.worlds.hosted.program import Program
from fairgrid.worlds.hosted.schema import SHARED_GENERATORS, HostedConfig
from fairgrid.worlds.hosted.solver import HostedSolver
from fairgrid.worlds.hosted.success import Termination, create_ambiguity_error, decide_success, infer_success

_SEED_COUNT, _SAMPLED_SEED_COUNT = 6, 2
_MAX_SAMPLED_STATES, _RANDOM_STEPS, _MAX_SAMPLES = 600, 32, 40
_MAX_TIMEOUT_STEPS = 4096
# Search limits for the first tasks, in calls of the class's `step`.
_MAX_SOLVE_STEPS, _MAX_GRAPH_STEPS = 50_000, 250_000

Episode = tuple[int, list[int]]  # a seed and actions


def find_first_seeds(host: Host, count: int) -> list[int]:
    """Return up to `count` of the lowest seeds for which generation finishes."""
    seeds = []
    for seed in range(20 * count):
        try:
            host.start(seed)
        except GenerationAbandonedError:
            continue
        seeds.append(seed)
        if len(seeds) == count:
            break
    if not seeds:
        raise UnsupportedError(f"{host.config.env_id} finished none of its first {20 * count} seeds")
    return seeds


class TransitionSampler:
    """Tries every action in a bounded breadth-first sample of states. Its coverage is incomplete."""

    def __init__(self, program: Program, config: HostedConfig, seeds: list[int]) -> None:
        self.program, self.seeds = program, seeds
        self._host = Host(program, config, detect_draws=True)
        self.events: dict[Any, Episode] = {}  # each type of transition -> an episode that ends with it
        self.has_drawn = self.has_reward = self.has_win = self.has_ended_at_goal = False
        self._turn_rewards: set[float] = set()
        self.terminations: set[Termination] = set()
        self.move_rewards: dict[int, float] = {}  # action -> its best unwrapped reward for changing the pose
        for seed in seeds[:_SAMPLED_SEED_COUNT]:
            self._sample_seed(seed)
        self.shared_generators = self._host.global_rng.drawn_names
        self.has_drawn = self.has_drawn or bool(self.shared_generators)

    @property
    def idle_reward(self) -> float:
        """The step cost, if every turn that changes nothing else has the same reward, or else 0."""
        return min(0.0, *self._turn_rewards) if len(self._turn_rewards) == 1 else 0.0

    def _get_local_state(self) -> tuple[Any, Any, Any]:
        env = self._host.env
        front_object = get_front_object(env)
        pose = int(env.agent_pos[0]), int(env.agent_pos[1]), int(env.agent_dir)
        front_key = front_object and (type(front_object).__name__, front_object.encode()[::2])
        return pose, getattr(env.carrying, "type", None), front_key

    def _is_at_only_goal(self) -> bool:
        env = self._host.env
        goals = [obj for obj in env.grid.grid if obj is not None and obj.type == "goal"]
        return len(goals) == 1 and env.grid.get(*env.agent_pos) is goals[0]

    def _sample_seed(self, seed: int) -> None:
        host = self._host
        host.start(seed)
        queue: list[tuple[HostCheckpoint, list[int], int]] = [(host.save_checkpoint(), [], 0)]
        seen = set()
        for saved, path, bonus_count in queue:
            for action in range(len(host.config.actions)):
                host.restore_checkpoint(saved)
                before = self._get_local_state()
                reward, outcome = host.step(action)
                self.has_drawn = self.has_drawn or saved.checkpoint.has_drawn()
                self.has_reward |= reward != 0
                self.has_win |= bool(outcome & SUCCESS)
                self.has_ended_at_goal |= bool(outcome & TERMINATED) and self._is_at_only_goal()
                after = self._get_local_state()
                if not outcome and before[0][:2] == after[0][:2] and before[1:] == after[1:]:
                    self._turn_rewards.update([reward] if before[0] != after[0] else [])
                if outcome & TERMINATED and host.termination:
                    self.terminations.add(host.termination)
                if not outcome and before[0] != after[0]:
                    unwrapped = host.get_unwrapped_reward(reward)
                    self.move_rewards[action] = max(unwrapped, self.move_rewards.get(action, unwrapped))
                event = action, outcome, (reward > 0) - (reward < 0), before[2], before[1] != after[1]
                self.events.setdefault(event, (seed, [*path, action]))
                # After a collected bonus, the same poses are visited again.
                has_bonus = reward > 0 and before[0] == after[0] and before[2] != after[2]
                next_bonus_count = bonus_count + has_bonus
                if not outcome and (after, next_bonus_count) not in seen and len(queue) < _MAX_SAMPLED_STATES:
                    seen.add((after, next_bonus_count))
                    queue.append((host.save_checkpoint(), [*path, action], next_bonus_count))

    def list_episodes(self) -> list[Episode]:
        """Return the seed and actions of each event, those with endings and rewards first."""
        events = sorted(self.events, key=lambda event: [not event[index] for index in (1, 2, 4, 3)])
        return [self.events[event] for event in events]


def _check_view_is_recomputable(host: Host) -> None:
    """Raise UnsupportedError if a searched state would lack the observation that an owner computes."""
    if find_owners(host.layers):
        view = host.view
        host.recompute_view()
        if not np.array_equal(view, host.view):
            raise UnsupportedError("its observation is not the image of the MiniGrid env that it owns")


def _infer_search(config: HostedConfig, sampler: TransitionSampler) -> tuple[HostedConfig, list[Episode]]:
    """Return `config` with its `search` mode, and some shortest solutions. Raise if search fails."""
    program, seeds = sampler.program, sampler.seeds
    make_host = functools.partial(Host, program, config)
    solver = HostedSolver(replace(config, search="values"), make_host, infer_decay=True)
    host, wins, remaining_steps = make_host(), [], _MAX_SOLVE_STEPS * len(seeds)
    for seed in seeds:
        host.start(seed)
        _check_view_is_recomputable(host)
        try:
            if actions := solver.solve(host.get_state(), min(remaining_steps, 3 * _MAX_SOLVE_STEPS)):
                wins.append((seed, actions))
        except LimitError:
            raise LimitError("it has too many states to search") from None
        remaining_steps -= solver.step_cost
    if not wins and sampler.has_reward:
        raise UnsupportedError("it pays rewards, but none of its first tasks can be won")
    host.start(seeds[0])
    try:
        solver.build_graph([host.get_state()], step_limit=_MAX_GRAPH_STEPS)
    except LimitError:
        return replace(config, search="shortest", win_decay=solver.win_decay or 0.0), wins
    return replace(config, search="values", win_decay=solver.win_decay or 0.0), wins


def record_samples(program: Program, config: HostedConfig, episodes: Iterable[Episode]) -> HostedConfig:
    """Return `config` with `episodes`, each a seed and actions, recorded in `samples`."""
    host = Host(program, config)
    return replace(config, samples=[samples.record_episode(host, *episode) for episode in episodes])


def _measure_step_cost(host: Host, sampler: TransitionSampler) -> float:
    """Return the most that the env charges for a turn or a move, also late in an episode."""
    rewards = [0.0, *sampler.move_rewards.values()]
    host.start(sampler.seeds[0])
    for _ in range(min(host.max_steps, _MAX_TIMEOUT_STEPS)):
        reward, outcome = host.step(0)
        if outcome:
            break
        rewards.append(host.get_unwrapped_reward(reward))
    return abs(min(rewards))


def _find_winning_terminations(config: HostedConfig, sampler: TransitionSampler) -> set[Termination]:
    """Return how the shortest episodes with a positive final reward terminate, if search finds any."""
    host, terminations = Host(sampler.program, config), set()
    with suppress(LimitError, UnsupportedError):
        for seed, actions in _infer_search(config, sampler)[1]:
            host.start(seed)
            if host.play_to_win(actions) and host.termination:
                terminations.add(host.termination)
    return terminations


def _infer_success_rule(config: HostedConfig, sampler: TransitionSampler) -> HostedConfig:
    """Return `config` with the parameters that `infer_success` needs. Raises InputError if none fit."""
    host = Host(sampler.program, config)
    config = replace(config, step_cost=_measure_step_cost(host, sampler))
    has_goal = any(cell is not None and cell.type == "goal" for cell in host.env.grid.grid)
    has_mission = hasattr(host.env, "instrs") or "_reward" in sampler.program.code.get_names(["step"])
    terminations = sampler.terminations
    if not (has_goal or has_mission or sampler.has_win):
        terminations = terminations | _find_winning_terminations(config, sampler)
    unreported = [end for end in terminations if end.reported_success is None and end.cell_type != "lava"]
    if any(infer_success(config, termination) for termination in terminations):
        return replace(config, success="inferred")
    rewards = {termination.reward for termination in unreported if termination.reward > 0}
    if has_goal:
        config = replace(config, wins_at_goal=sampler.has_ended_at_goal and not rewards)
    elif len(rewards) == 1 and not any(termination.mission_reward for termination in unreported):
        config = replace(config, win_reward=min(rewards))
    elif unreported and not rewards and not has_mission:
        raise create_ambiguity_error(config.env_id, "it has no goal, and no final reward is positive")
    return replace(config, success="inferred")


def _try_lazy_draws(
    config: HostedConfig, sampler: TransitionSampler
) -> tuple[HostedConfig, TransitionSampler]:
    """Return a config with `lazy_draws` and its sampler if no draw changes a step, else the inputs."""
    lazy_config = replace(config, lazy_draws=True)
    with suppress(FairgridError):  # the class may need a real float, for example to store it
        if not (lazy_sampler := TransitionSampler(sampler.program, lazy_config, sampler.seeds)).has_drawn:
            return lazy_config, lazy_sampler
    return config, sampler


def infer_config(program: Program, config: HostedConfig) -> tuple[HostedConfig, str]:
    """Return the complete config, and the reason that the world has no solver (or "")."""
    host = Host(program, config)
    seeds = find_first_seeds(host, _SEED_COUNT)
    sampler = TransitionSampler(program, config, seeds)
    if sampler.has_drawn:
        config, sampler = _try_lazy_draws(config, sampler)
    if not config.success and config.from_minigrid:
        config = replace(config, wins_at_goal=sampler.has_ended_at_goal and not sampler.has_win)
    elif not config.success:
        config = _infer_success_rule(config, sampler)
        for termination in sorted(sampler.terminations, key=repr):
            decide_success(config, termination)  # raises if it is ambiguous
    shared = program.code.find_shared_generators() | sampler.shared_generators
    config = replace(config, idle_reward=sampler.idle_reward, shared_generators=sorted(shared))
    wins: list[Episode] = []
    try:
        if sampler.has_drawn:
            raise StochasticStepError
        config, wins = _infer_search(config, sampler)
        reason = ""
    except (LimitError, UnsupportedError) as error:
        config, reason = disable_solver(program, config, error), str(error)
        if sampler.has_drawn:
            config = replace(config, shared_generators=sorted(shared))
    if config.is_stochastic:  # seeds now affect the steps, so the recorded paths are stale
        sampler = TransitionSampler(program, config, seeds)

    draw = random.Random(0).random  # the only method that is stable across Python versions
    rollouts = [(seed, [int(draw() * len(config.actions)) for _ in range(_RANDOM_STEPS)]) for seed in seeds]
    # Comparing two instances drops values such as timestamps.
    constants = set(host.attributes.get_numeric_constants().items())
    constants &= Host(program, config).attributes.get_numeric_constants().items()
    config = replace(config, constants=dict(sorted(constants)))
    episodes = [*wins, *rollouts, *sampler.list_episodes()]
    return record_samples(program, config, episodes[:_MAX_SAMPLES]), reason


def disable_solver(program: Program, config: HostedConfig, cause: Exception) -> HostedConfig:
    """Return `config` without search. Rare draws then go undetected, so code that may draw is assumed to."""
    if isinstance(cause, StochasticStepError) or config.lazy_draws:
        config = replace(config, lazy_draws=UNSET, is_stochastic=True, shared_generators=SHARED_GENERATORS)
    is_stochastic = config.is_stochastic or program.code.can_draw_randomly()
    return replace(config, search="nothing", is_stochastic=is_stochastic)
