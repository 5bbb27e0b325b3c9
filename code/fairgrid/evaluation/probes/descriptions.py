"""A one-sentence explanation of each probe question, modality and variant, for reports."""

QUESTION_DESCRIPTIONS = {
    "facing": "Which way does the agent face?",
    "front": "What is in the cell in front of the agent?",
    "where": "In which compass direction is an object from the agent?",
    "door": "Is a door open, closed or locked?",
    "effect": "Would an action move the agent, or pick up, drop or open something?",
    "action": "Which action is optimal in this state?",
    "optimal": "Was the action taken in this state optimal?",
    "nearer": "Which of two states of one task needs fewer actions to win?",
    "decisive": "Which step of a lost episode was the first after which no win fitted in the budget?",
}
MODALITY_DESCRIPTIONS = {
    "picture": "The board is shown as an image.",
    "text": "The board is given as text, so the answer needs no vision.",
}
VARIANT_DESCRIPTIONS = {
    "plain": "The board is unchanged.",
    "recoloured": "Doors, keys, balls and boxes have other colours, which does not change the difficulty.",
    "mirrored": "The board is reflected left to right, which does not change the difficulty.",
}
