"""Detecting from `prompt_tokens` that a server truncated a prompt without reporting an error."""

from fairgrid.evaluation.policies.base import NoReplyError
from fairgrid.play.dialogue.prompt import Prompt

# No context window is smaller, so a lower count is a placeholder and not evidence of truncation.
MIN_CONTEXT_TOKENS = 500


def detect_truncation(prompt: Prompt, token_count: int, previous_token_count: int = 0) -> NoReplyError | None:
    """Check whether `token_count` is too low for `prompt`. A word takes at least one token.

    Assistant messages are not counted, because chat templates remove their thoughts.

    Args:
        prompt: The prompt that was sent.
        token_count: The server's `prompt_tokens` for it.
        previous_token_count: That of a request which `prompt` extends by one turn, or 0 if there is none.

    Returns:
        The failure, or None if `token_count` is plausible.
    """
    if max(token_count, previous_token_count) < MIN_CONTEXT_TOKENS or not token_count:
        return None
    texts = prompt.system, *(exchange.text for exchange in prompt.earlier), prompt.text
    word_counts = [len(text.split()) for text in texts]
    minimum = max(sum(word_counts), previous_token_count + word_counts[-1])
    if token_count >= minimum:
        return None
    advice = "raise its context length" + (", or lower --history or --shots" if prompt.earlier else "")
    return NoReplyError(
        f"the server truncated the prompt: prompt_tokens is {token_count:,}, expected at least {minimum:,} "
        f"({advice})"
    )
