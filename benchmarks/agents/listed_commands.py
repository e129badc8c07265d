"""TextWorld for a model that writes its commands, with the same help as one that picks among them."""

from difflib import get_close_matches

from actors.environments.textworld_game import TextWorld


class Listed(TextWorld):
    """Each observation lists the valid commands, and a reply counts as the one that it resembles most.

    A small model almost never writes a command exactly, so it would otherwise earn nothing to learn from.
    """

    def reset(self, game: str) -> str:
        return self._with_commands(super().reset(game))

    def step(self, action: str) -> tuple[str, float, bool]:
        (command,) = get_close_matches(action.lower(), self.valid_actions(), n=1, cutoff=0)
        observation, reward, done = super().step(command)
        return self._with_commands(observation), reward, done

    def _with_commands(self, observation: str) -> str:
        return f"{observation}\nYou can: {', '.join(self.valid_actions())}"
