"""Prompt construction and reply parsing for one suite and one `Prompting`."""

import functools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fairgrid.errors import InputError, LimitError, UnsupportedError
from fairgrid.play.dialogue import templates
from fairgrid.play.dialogue.grammar import ParsedReply, get_grammar
from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompt import Exchange, Prompt
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.play.expert import iter_expert_steps
from fairgrid.suite.mixture import require_equal
from fairgrid.suite.split import Split
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import Simulator, State, World, start_task
from fairgrid.worlds.replay import iter_steps

_MAX_CACHED_REPLY_LENGTH = 64  # in characters; longer replies rarely repeat
_MAX_PLANNER_STEPS = 24  # per few-shot example, because a planner's episodes can be very long
_MAX_CONSECUTIVE_FAILURES = 8  # tasks that exceed the solver's limit, before few-shot sampling fails


class Scene(NamedTuple):
    """The parts of a user message that depend only on the state."""

    text: str
    picture: Picture | None


class Prompter:
    """Builds prompts and parses replies. It is stateless, so dialogues share one from `get_prompter`.

    Attributes:
        system: The system prompt.
        actions: The name that the prompt uses for each of the world's actions, in the world's order.
        examples: The few-shot examples. `get_examples` replaces any that come from the task being played.
    """

    def __init__(self, suite: Suite, prompting: Prompting) -> None:
        self.suite, self.world, self.prompting = suite, suite.world, prompting
        narrator = self.world.narrator
        if prompting.partial_view:
            make_narrator = narrator.make_balrog if prompting.style == "balrog" else narrator.make_egocentric
            narrator = make_narrator(self.world.egocentric)
        if prompting.text_only and "text" not in self.world.observations:
            raise InputError(f"text_only must be False for {suite.name}, which has no text observation")
        self.narrator = narrator
        self._egocentric_camera = self.world.egocentric if prompting.partial_view else None
        self._includes_description = prompting.text_only or prompting.style == "balrog"
        self.feedback_line_count = templates.get_feedback_line_count(prompting)
        self.actions = tuple(map(narrator.get_action_name, self.world.actions))
        self.system = templates.format_system_prompt(prompting, narrator.get_instructions(), self.actions)
        limit = prompting.actions_per_reply
        self._parse = get_grammar(self.world.actions, prompting.tag, limit, prompting.grammar).parse
        self._parse_cached = functools.lru_cache(1024)(self._parse)
        self._format_cached = functools.lru_cache(1024)(self._format_reply)
        self._expert_actions: dict[str, list[int]] = {}  # by task id
        self._build_cached_examples = functools.lru_cache(32)(self._build_examples)
        self.examples = self._build_examples(None) if prompting.shots else ()
        self._example_task_ids = set(self._expert_actions)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_prompter, (self.suite, self.prompting)

    def parse_reply(self, reply: str | None, cut_off: bool = False) -> ParsedReply:
        """Parse `reply` into the world's actions. It is invalid if `cut_off` (it hit a token limit)."""
        if cut_off:
            return ParsedReply((), "cut_off")
        if reply is not None and not isinstance(reply, str):
            raise InputError(f"reply must be a string, such as {self.actions[0]!r}, got {reply!r:.80}")
        is_long = reply and len(reply) > _MAX_CACHED_REPLY_LENGTH
        return self._parse(reply) if is_long else self._parse_cached(reply)

    def format_reply(self, *actions: str) -> str:
        """Return the reply that plays `actions`, in the format that the system prompt requests."""
        return self._format_cached(actions)

    def _format_reply(self, actions: tuple[str, ...]) -> str:
        names, tag = ", ".join(map(self.narrator.get_action_name, actions)), self.prompting.tag
        return names if templates.expects_bare_reply(self.prompting) else f"<{tag}>{names}</{tag}>"

    def describe_state(self, state: State) -> str:
        """Return the lines of a user message that the world's narrator provides."""
        status_lines = list(map(": ".join, self.narrator.get_status(state).items()))
        if not self._includes_description:
            return "\n".join(status_lines)
        lines = self.narrator.describe(state).splitlines()
        return "\n".join(lines + [status_line for status_line in status_lines if status_line not in lines])

    def describe_action(self, before: State, action: int, after: State) -> str:
        """Return the feedback line that describes the effect of a valid `action`."""
        return f"- {self.actions[action]}: {self.narrator.describe_transition(before, action, after)}"

    def get_image(self, state: State, simulator: Simulator | None = None) -> Picture | None:
        """Return the agent's view of `state`.

        Args:
            state: A state, which the caller must not modify afterwards.
            simulator: A simulator in that state, for a world that cannot render lazily. One is created if
                needed.

        Returns:
            The image, or None if the prompting is text-only.
        """
        if self.prompting.text_only:
            return None
        if self.narrator.renders_lazily:
            return Picture._of_state(self._egocentric_camera or self.world, state)
        if self._egocentric_camera:
            return Picture.of_frame(self._egocentric_camera.draw(state))
        if simulator:
            return Picture.of_frame(simulator.render(0))
        new_simulator = self._make_simulator([])
        new_simulator.set_state(0, state)
        return self.get_image(state, new_simulator)

    @functools.cached_property
    def image_shape(self) -> tuple[int, ...] | None:
        """The shape of a prompt's image, or None if the prompting is text-only."""
        image = self.get_image(self.suite[self.suite.scored_split].states[0])
        return image.array.shape if image else None

    def get_scene(self, state: State) -> Scene:
        """Return the text and image of `state`, without the step budget and the recent actions."""
        return Scene(self.describe_state(state), self.get_image(state))

    def build_prompt(self, state: State) -> Prompt:
        """Return the first prompt of a dialogue that starts in `state`, which is any prompt if stateless."""
        description, image = self.get_scene(state)
        actions_left = state["max_steps"] - state["step_count"]
        text = templates.format_turn(self.prompting, description, actions_left, ())
        return self.assemble(text, image, state["step_count"], "", self.examples)

    def assemble(
        self, text: str, image: Picture | None, step: int, episode: str, earlier: tuple[Exchange, ...]
    ) -> Prompt:
        """Return the prompt of a turn. `earlier` holds the few-shot examples and then the history."""
        step, system_role = 0 if self.prompting.stateless else step, self.prompting.system_role
        return Prompt(self.system, text, image, self.actions, step, episode, earlier, system_role)

    def get_examples(self, task_id: str) -> tuple[Exchange, ...]:
        """Return the few-shot examples for `task_id`, none of which comes from that task."""
        return self._build_cached_examples(task_id) if task_id in self._example_task_ids else self.examples

    def _build_examples(self, excluded_task_id: str | None) -> tuple[Exchange, ...]:
        prompting, tasks, examples = self.prompting, self.suite["train"], list[Exchange]()
        if set(tasks.task_ids) <= {excluded_task_id}:
            raise UnsupportedError(f"shots must be 0: {self.suite.name} has no other training task to show")
        simulator = self._make_simulator(tasks.states)
        samples = self._sample_expert_steps(simulator)
        while len(examples) < prompting.shots:
            index, past_actions, next_actions = next(samples)
            if tasks.task_ids[index] == excluded_task_id:
                continue
            start_task(simulator, index)
            states = [simulator.get_state(0) for _ in iter_steps(simulator, past_actions)]
            feedback = list(map(self.describe_action, states, past_actions, states[1:]))
            state, feedback = states[-1], feedback[-self.feedback_line_count :]
            actions_left = state["max_steps"] - state["step_count"]
            text = templates.format_turn(prompting, self.describe_state(state), actions_left, feedback)
            text = templates.format_example(len(examples) + 1, text)
            names = [self.world.actions[action] for action in next_actions[: prompting.actions_per_reply]]
            examples.append(Exchange(text, self.get_image(state, simulator), self.format_reply(*names)))
        return tuple(examples)

    def _sample_expert_steps(self, simulator: Simulator) -> Iterator[tuple[int, list[int], list[int]]]:
        """Sample steps of expert play indefinitely, in the same sequence in every run.

        Each step has the action that has been sampled least so far; otherwise nearly all would be `forward`.

        Args:
            simulator: A single-slot simulator over the training tasks.

        Yields:
            The index of a training task, the expert's actions before the step, and those from the step on.

        Raises:
            UnsupportedError: The expert fails on `_MAX_CONSECUTIVE_FAILURES` tasks in a row.
        """
        task_ids, rng = self.suite["train"].task_ids, random.Random(0)
        action_counts, failure_count = [0] * len(self.actions), 0
        while failure_count < _MAX_CONSECUTIVE_FAILURES:
            task_id = task_ids[index := int(rng.random() * len(task_ids))]
            if task_id not in self._expert_actions:
                start_task(simulator, index)
                with suppress(LimitError, UnsupportedError):
                    self._expert_actions[task_id] = list(iter_expert_steps(simulator, _MAX_PLANNER_STEPS))
            actions = self._expert_actions.get(task_id)
            failure_count = 0 if actions else failure_count + 1
            if actions:
                rarest = min(actions, key=lambda action: (action_counts[action], action))
                action_counts[rarest] += 1
                steps = [step for step, action in enumerate(actions) if action == rarest]
                step = steps[int(rng.random() * len(steps))]
                yield index, actions[:step], actions[step:]
        raise UnsupportedError(f"shots must be 0: {self.suite.name} has no solver or planner for examples")

    def _make_simulator(self, tasks: Sequence[State]) -> Simulator:
        return self.world.make_simulator(tasks, 1, self.world.spec.cheapest_observation)


def get_prompter(suite: Suite, prompting: Prompting) -> Prompter:
    """Return the shared `Prompter`, or raise InputError if the world does not support `prompting`."""
    return _get_cached_prompter(suite, suite.world, suite["train"] if prompting.shots else None, prompting)


def check_mixable(suites: Sequence[Suite], prompting: Prompting) -> None:
    """Raise InputError unless all `suites` support `prompting` and their images have the same shape."""
    require_equal("image shape", suites, lambda suite: get_prompter(suite, prompting).image_shape)


@functools.lru_cache(32)
def _get_cached_prompter(
    suite: Suite, world: World, examples: Split | None, prompting: Prompting
) -> Prompter:
    """Equal suites can differ in `world` (the user's class) and `examples` (a mixture's exclusions)."""
    return Prompter(suite, prompting)
