"""TextWorld for a model that writes its commands, so that it knows as much as one that picks among them."""

from actors.environments.textworld_game import TextWorld


class Listed(TextWorld):
    """Each observation lists the valid commands.

    Any other reply ends the episode. With no turn to spare it is lost, and its other steps would be wasted.
    """

    def reset(self, game: str) -> str:
        return self._with_commands(super().reset(game))

    def step(self, action: str) -> tuple[str, float, bool]:
        before = self._commands
        observation, reward, done = super().step(action)
        return self._with_commands(observation), reward, done or self._commands == before

    def _with_commands(self, observation: str) -> str:
        return f"{observation}\nYou can: {', '.join(self.valid_actions())}"
