"""RoboCourier with any arguments and a new layout on every reset, as a Gymnasium env."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from fairgrid.errors import EpisodeError, InputError
from fairgrid.play.env import Step, validate_action
from fairgrid.validation import validate_choice
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED, State
from fairgrid.worlds.courier.schema import make_start_state, parse_arguments
from fairgrid.worlds.courier.world import make_world


class RoboCourierEnv(gymnasium.Env[Any, Any]):
    """A Gymnasium env that samples a uniform layout on each reset. A few layouts are unsolvable.

    `info` always has `success`. At an episode's last step it also has `is_success` (for Stable-Baselines3),
    `steps` and `battery` (the fraction that remains).

    Args:
        observation: "vector", "rgb" or "text".
        render_mode: None, "rgb_array" or "ansi".
        seed: The seed of the layouts, until `reset` receives another.
        **arguments: The parameters of the rules: `grid_size`, `battery_max`, `step_cost`, `delivery_reward`,
            `battery_fail_penalty`, `use_stay` and `max_steps`.

    Raises:
        InputError: An argument is unknown or invalid.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's own form)

    def __init__(
        self,
        *,
        observation: str = "vector",
        render_mode: str | None = None,
        seed: int | None = None,
        **arguments: Any,
    ) -> None:
        self.world = world = make_world(parse_arguments(arguments))
        self.render_mode = validate_choice("render_mode", render_mode, (None, "rgb_array", "ansi"))
        self._simulator = world.make_simulator(
            [], 1, validate_choice("observation", observation, world.observations)
        )
        self.action_names = world.actions
        self.action_space = gymnasium.spaces.Discrete(len(world.actions))
        self.observation_space = self._simulator.space
        self._started = self._running = False
        super().reset(seed=seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: A new seed for the layouts.
            options: `{"state": state}` restores `state` instead of sampling a layout.

        Returns:
            The observation and `info`.

        Raises:
            InputError: `options` has another key, or the state is impossible in this world.
        """
        super().reset(seed=seed)
        if options and options.keys() != {"state"}:
            raise InputError(f"options must have only the key 'state', got {list(options)}")
        state = options["state"] if options else self._sample_start_state()
        self._simulator.set_state(0, state)
        outcome = self.world.get_outcome(state)
        self._started, self._running = True, not outcome
        return self._simulator.observe()[0], {"success": bool(outcome & SUCCESS)}

    def _sample_start_state(self) -> State:
        arguments = self.world.arguments
        return make_start_state(
            arguments, self.np_random.choice(arguments.grid_size**2, 4, replace=False).tolist()
        )

    def step(self, action: Any) -> Step:
        """Take one step.

        Args:
            action: An index into `action_names`.

        Returns:
            The observation, reward, `terminated`, `truncated` and `info`.

        Raises:
            EpisodeError: No episode is running.
            InputError: `action` is not in `action_space`.
        """
        if not self._running:
            raise EpisodeError("no episode is running; call reset first")
        observation, reward, outcome = self._simulator.step_one(validate_action(action, self.action_names))
        if not outcome:
            return observation, reward, False, False, {"success": False}
        self._running, state = False, self.get_state()
        success = bool(outcome & SUCCESS)
        info = {"success": success, "is_success": success, "steps": state["step_count"]}
        info |= self.world.scorer.get_metrics(state)
        return observation, reward, bool(outcome & TERMINATED), bool(outcome & TRUNCATED), info

    def get_state(self) -> State:
        """Get the current state.

        Returns:
            JSON data that `reset(options={"state": state})` restores.

        Raises:
            EpisodeError: `reset` has not been called.
        """
        if not self._started:
            raise EpisodeError("no episode has started; call reset first")
        return self._simulator.get_state(0)

    def render(self) -> Any:
        """Render the current state.

        Returns:
            Text if `render_mode` is "ansi", otherwise a uint8 [height, width, 3] image.

        Raises:
            EpisodeError: `reset` has not been called.
        """
        render_state = self.world.narrator.describe if self.render_mode == "ansi" else self.world.draw
        return render_state(self.get_state())


def make_env(**arguments: Any) -> RoboCourierEnv:
    """Create a RoboCourier env with random layouts.

    Args:
        **arguments: The arguments of `RoboCourierEnv`, including the parameters of the rules, such as
            `grid_size` and `battery_max`.

    Returns:
        The env, with a Gymnasium `spec`.

    Raises:
        InputError: An argument is unknown or invalid.
    """
    env = RoboCourierEnv(**arguments)
    env.spec = EnvSpec("RoboCourier-v0", "robocourier:make_env", kwargs=arguments, order_enforce=False)
    return env
