"""An advantage under which a right answer counts the more, the rarer it is in its group.

The model begins by answering 1 to every picture. This gives the other digits as much gradient as that one.
"""


def by_rarity(rewards):
    return (rewards - rewards.mean()) / rewards.mean().clamp(min=1e-6)
