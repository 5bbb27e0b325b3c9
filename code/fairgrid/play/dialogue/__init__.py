"""The text interface to an episode: prompts, replies and their grammar."""
