"""Make small games with TextWorld's own generator, and train.jsonl and test.jsonl with a row for each."""

import itertools
import json
from pathlib import Path

PROMPT = "Reply with the next command."


def make_games(folder: Path, train: int = 48, test: int = 32, lengths: tuple[int, ...] = (1, 2)) -> None:
    """Two rooms, three objects, and quests of these lengths in turn. No two games have the same solution."""
    import textworld
    from textworld.generator import compile_game, make_game
    from textworld.generator.data import KnowledgeBase

    seeds, solutions = itertools.count(), set()
    for name, count in (("test", test), ("train", train)):
        rows: list[str] = []
        while len(rows) < count:
            options = textworld.GameOptions()
            options.seeds = seed = next(seeds)
            options.kb, options.nb_rooms, options.nb_objects = KnowledgeBase.default(), 2, 3
            options.quest_length = lengths[len(rows) % len(lengths)]
            options.path = str(folder / "games" / f"{seed}.z8")
            game = make_game(options)
            if (solution := tuple(game.walkthrough)) not in solutions and len(solution) >= min(lengths):
                solutions.add(solution)
                compile_game(game, options)
                rows.append(json.dumps({"prompt": PROMPT, "game": f"games/{seed}.z8"}) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    make_games(Path(__file__).parent)
