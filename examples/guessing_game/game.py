import copy
import random
import re

from rollstream import Environment


class Guess(Environment):
    def __init__(self, highest=7):
        self.highest = highest

    def reset(self, seed):
        self.secret = random.Random(seed).randint(1, self.highest)

    def step(self, action):
        guess = re.search(r"\d", action)
        if not guess:
            return "say a digit", 0.0, False
        if int(guess[0]) == self.secret:
            return "right", 1.0, True
        return "higher" if int(guess[0]) < self.secret else "lower", 0.0, False

    # Only PriorZero needs these two.
    def valid_actions(self):
        return [str(number) for number in range(1, self.highest + 1)]

    def clone(self):
        return copy.copy(self)
