import random

generator = random.Random(0)


def reply(prompt):
    actions = ["forward"] * 6 + ["right", "right", "left", "jump"]
    return f"<think>Perhaps left.</think><action>{generator.choice(actions)}</action>"
