"""The prompt text that is common to all worlds.

Scores are comparable only under identical text, so any change, here or in a world's narrator, requires a new
`Prompting.version`.
"""

from collections.abc import Sequence

from fairgrid.play.dialogue.prompting import Prompting

INVALID_FEEDBACK = "- invalid reply: one action was spent"
NO_REPLY = "(no reply)"  # for the history, because servers reject an empty message
_BALROG_NOTICE = "Your last reply named no action, so one action was spent on nothing."


def get_feedback_line_count(prompting: Prompting) -> int:
    """Return how many recent actions a turn lists, which covers at least one whole reply."""
    return max(2, prompting.actions_per_reply)


def format_system_prompt(prompting: Prompting, instructions: str, names: Sequence[str]) -> str:
    """Return the user's system prompt, or else `instructions` followed by the turn and reply formats."""
    if prompting.system is not None:
        return prompting.system
    sentences = [*_describe_turn_format(prompting), *_describe_reply_format(prompting, ", ".join(names))]
    return f"{instructions}\n\n{' '.join(sentences)}"


def _describe_turn_format(prompting: Prompting) -> list[str]:
    count = get_feedback_line_count(prompting)
    listed = f" and your last {'two' if count == 2 else count} actions"
    lists_actions = not prompting.stateless and prompting.style == "fairgrid"
    sentences = [f"Each turn shows the present situation{listed * lists_actions}."]
    if prompting.shots:
        sentences.append("The turns marked as examples are from other episodes, and show good replies.")
    if prompting.history:
        turns = "turn stays" if prompting.history == 1 else f"{prompting.history} turns stay"
        sentences.append(f"Your last {turns} in view; act on the latest.")
    return sentences


def expects_bare_reply(prompting: Prompting) -> bool:
    """Return whether the prompt requests an action name without a tag."""
    return prompting.choose or (prompting.style == "balrog" and prompting.actions_per_reply == 1)


def _describe_reply_format(prompting: Prompting, names: str) -> list[str]:
    if expects_bare_reply(prompting):
        return [f"Reply with the name of one action and nothing else: {names}."]
    tag, max_actions = prompting.tag, prompting.actions_per_reply
    form = (
        f"exactly one action, as <{tag}>NAME</{tag}>, where NAME"
        if max_actions == 1
        else f"1 to {max_actions} actions to play in order, as <{tag}>NAME, NAME</{tag}>, where each NAME"
    )
    return [
        "You may reason first inside <think></think>.",
        f"Then give {form} is one of: {names}.",
        "Any other reply wastes an action.",
    ]


def format_turn(prompting: Prompting, scene: str, actions_left: int, feedback: Sequence[str]) -> str:
    """Return a user message: the narrator's `scene`, the remaining step budget and the `feedback` lines."""
    if prompting.stateless:
        return scene
    if prompting.style == "balrog":
        return f"{_BALROG_NOTICE}\n{scene}" if feedback and feedback[-1] == INVALID_FEEDBACK else scene
    if not feedback:
        return f"{scene}\nActions left: {actions_left}\nLast actions: none"
    return "\n".join((scene, f"Actions left: {actions_left}", "Last actions, oldest first:", *feedback))


def format_example(number: int, text: str) -> str:
    """Prefix `text` with the heading of few-shot example `number`."""
    return f"Example {number}, from another episode:\n{text}"
