"""The questions of a probe in each modality and variant, with their prompts and reply parsing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fairgrid.errors import InputError, UnsupportedError
from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.probes.case import ProbeCase
from fairgrid.evaluation.probes.critics import CRITIC_QUESTIONS, get_state_captions
from fairgrid.evaluation.probes.sample import ACTION_QUESTION, PLAIN_VARIANT, CaseSampler
from fairgrid.gc_control import disable_gc
from fairgrid.play.dialogue.grammar import DEFAULT_TAG, parse_reply
from fairgrid.play.dialogue.prompt import Exchange, Prompt
from fairgrid.play.dialogue.prompter import Prompter, Scene, get_prompter
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.store import Suite
from fairgrid.validation import validate_choice, validate_int

# Scores are comparable only under one sample and wording, so a change to either needs a new version.
PROBE_VERSION = "fairgrid-probe-v1"
DEFAULT_STATE_COUNT, _MAX_STATE_COUNT = 100, 100_000
IMAGE_MODALITY, TEXT_MODALITY = "picture", "text"
_TAG = "answer"
_ACKNOWLEDGEMENT = "OK."  # the reply between the images of one question, since a user message has one image
_ALLOWED_PROMPTING_FIELDS = ("system_role", "tag", "choose", "text_only", "stateless", "grammar")

Names = str | Iterable[str] | None


class ProbeCondition(NamedTuple):
    """An experimental condition, which is one row of the results."""

    question: str
    modality: str
    variant: str


ProbeKey = tuple[ProbeCondition, int]


@dataclass(frozen=True)
class Probe:
    """One case under one condition."""

    condition: ProbeCondition
    index: int  # of the case in the sample
    case: ProbeCase
    prompter: Prompter

    @property
    def key(self) -> ProbeKey:
        return self.condition, self.index

    def build_prompt(self) -> Prompt:
        case, prompter = self.case, self.prompter
        if self.condition.question == ACTION_QUESTION:
            return prompter.build_prompt(case.state)
        *earlier_scenes, (description, image) = self._build_scenes()
        lines = [*description.splitlines(), case.wording, f"Answer with one of: {', '.join(case.choices)}."]
        earlier = tuple(Exchange(*scene, _ACKNOWLEDGEMENT) for scene in earlier_scenes if image)
        text = "\n\n".join([*(scene.text for scene in earlier_scenes if not image), "\n".join(lines)])
        system_prompt = _build_system_prompt(prompter)
        return Prompt(
            system_prompt, text, image, case.choices, 0, "", earlier, prompter.prompting.system_role
        )

    def _build_scenes(self) -> list[Scene]:
        question, prompter = self.condition.question, self.prompter
        scenes = list(map(prompter.get_scene, self.case.states))
        if question in CRITIC_QUESTIONS:
            captioned = zip(get_state_captions(question, len(scenes)), scenes, strict=True)
            return [Scene(f"{caption}\n{text}", image) for caption, (text, image) in captioned]
        # The status lines are removed, because they would reveal the agent's direction.
        status_lines = set(map(": ".join, prompter.narrator.get_status(self.case.state).items()))
        lines = [line for line in scenes[0].text.splitlines() if line not in status_lines]
        return [Scene("\n".join(lines), scenes[0].picture)]

    def format_reply(self, choice: str) -> str:
        """Return a reply that gives `choice` in the format that the prompt requests."""
        if self.condition.question == ACTION_QUESTION:
            return self.prompter.format_reply(choice)
        return choice if self.prompter.prompting.choose else f"<{_TAG}>{choice}</{_TAG}>"

    def parse_reply(self, reply: Reply) -> tuple[int, str | None]:
        """Return the index of the choice in `reply.text`, or `len(choices)` and the cause if invalid."""
        text, choices, prompting = reply.text, self.case.choices, self.prompter.prompting
        if self.condition.question == ACTION_QUESTION or reply.cut_off:
            names, cause = self.prompter.parse_reply(text, reply.cut_off)
        else:  # a policy that was trained to act may know only the action tag
            tag = next((tag for tag in (_TAG, prompting.tag) if f"<{tag}>" in text.lower()), DEFAULT_TAG)
            names, cause = parse_reply(text, choices, tag, grammar=prompting.grammar)
        return choices.index(names[0]) if names else len(choices), cause


def _build_system_prompt(prompter: Prompter) -> str:
    """Return the system prompt of every question except the best action."""
    reply_format = (
        "Reply with only the answer."
        if prompter.prompting.choose
        else f"You may reason first inside <think></think>. Then give one answer, as <{_TAG}>NAME</{_TAG}>."
    )
    instructions = prompter.narrator.get_instructions()
    return f"{instructions}\n\nDo not act now. Answer one question about the situation. {reply_format}"


class ProbeSet:
    """All questions for the arguments of `run_probe`. `probes` lists them in the order of the requests."""

    @disable_gc()
    def __init__(
        self,
        suite: Suite,
        prompting: Prompting,
        ask: Names,
        n: int,
        modalities: Names,
        variants: Names,
        split: str | None = None,
    ) -> None:
        world, questions = suite.world, suite.world.questions
        if world.solver is None:
            raise UnsupportedError(f"{suite.name} has no exact answers, so it cannot be probed")
        if prompting != Prompting(**{name: getattr(prompting, name) for name in _ALLOWED_PROMPTING_FIELDS}):
            raise InputError(
                "a probe is one turn on the whole board with its own wording, so prompting may set only "
                f"text_only, system_role, tag and choose; got {prompting.version}"
            )
        self.suite, self.split = suite, suite.scored_split
        if split is not None:
            self.split = validate_choice("split", split, ("train", "validation"))
        self.prompting = prompting.replace(stateless=True, text_only=False)
        self.state_count = validate_int("n", n, _MAX_STATE_COUNT + 1, 1)
        available = [] if prompting.text_only else [IMAGE_MODALITY]
        available += [TEXT_MODALITY] if "text" in world.observations else []
        self.modalities = _select_names("modalities", modalities, available or [TEXT_MODALITY], suite)
        world_questions, world_variants = (questions.names, questions.variants) if questions else ((), ())
        self.variants = _select_names("variants", variants, [PLAIN_VARIANT, *world_variants], suite)
        prompters = {
            modality: get_prompter(suite, self.prompting.replace(text_only=modality == TEXT_MODALITY))
            for modality in self.modalities
        }
        self.system_prompt = _build_system_prompt(prompters[self.modalities[0]])
        # Critic questions are opt-in, so that default runs of `PROBE_VERSION` remain comparable.
        names = [*world_questions, ACTION_QUESTION]
        if ask is not None:
            names = _select_names("ask", ask, [*names, *CRITIC_QUESTIONS], suite)
        sampler = CaseSampler(suite, self.split, self.state_count, names)
        self.question_names, self.probes = list[str](), list[Probe]()
        for name in names:
            cases = {variant: sampler.build_cases(name, variant) for variant in self.variants}
            if any(cases.values()):
                self.question_names.append(name)
            elif ask is not None:
                reason = (
                    "its states give no balanced sample"
                    if name in CRITIC_QUESTIONS
                    else "all states have the same answer"
                )
                raise InputError(f"{name} cannot be asked of {suite.name}: {reason}")
            self.probes += [
                Probe(ProbeCondition(name, modality, variant), index, case, prompter)
                for modality, prompter in prompters.items()
                for variant in self.variants
                for index, case in enumerate(cases[variant])
            ]
        if not self.probes:
            raise InputError(f"{suite.name} has no question whose answer differs between its states")

    @property
    def selection(self) -> dict[str, list[str]]:
        """The arguments that reproduce this set, together with `suite`, `prompting` and `n`."""
        return {"ask": self.question_names, "modalities": self.modalities, "variants": self.variants}


def _select_names(parameter: str, value: Names, available: Sequence[str], suite: Suite) -> list[str]:
    """Return the names in `value` in the order of `available`, so that the user's order has no effect."""
    if value is None:
        return list(available)
    parts = value.split(",") if isinstance(value, str) else value
    names = {str(part).strip().lower().replace("recolored", "recoloured") for part in parts} - {""}
    if not names or names - set(available):
        raise InputError(
            f"{parameter} must be among {', '.join(available)} for {suite.name}, got {value!r:.80}"
        )
    return [name for name in available if name in names]
