import copy
import random
import re

from rollstream import Environment


class Guess(Environment):
    def reset(self, seed):
        self.secret = random.Random(seed).randint(1, 7)

    def step(self, action):
        guess = re.search(r"\b[1-7]\b", action)
        if not guess:
            return "say a number", 0.0, False
        if int(guess[0]) == self.secret:
            return "right", 1.0, True
        return "higher" if int(guess[0]) < self.secret else "lower", 0.0, False

    # Only PriorZero needs these two.
    def valid_actions(self):
        return list("1234567")

    def clone(self):
        return copy.copy(self)
