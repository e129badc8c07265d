"""A game without `clone()`, whose reward comes three turns after the choice that earns it."""

COLOURS = ("red", "green", "blue")
ON, BACK = "go on", "turn back"
_WAY = ("You are in a hall.", "You are on the stairs.", "You are at the vault.")


class Vault:
    """Take the key that fits, and go on three times: that pays 1. Nothing else pays.

    A random player wins once in 32 games. No later observation tells which key was taken.
    """

    def reset(self, seed):
        self.lock, self.key, self.place = COLOURS[seed % 3], None, 0
        return f"The vault has a {self.lock} lock."

    def valid_actions(self):
        return [ON, BACK] if self.key else [*(f"take the {colour} key" for colour in COLOURS), "take the bus"]

    def step(self, action):
        if action in ("take the bus", BACK):
            return "You go home.", 0.0, True
        if self.place == len(_WAY):
            fits = self.lock in self.key
            return "It opens." if fits else "It stays shut.", float(fits), True
        self.key, self.place = self.key or action, self.place + 1
        return _WAY[self.place - 1], 0.0, False
