"""Draws the pictures of the shapes example, and writes train.jsonl and test.jsonl beside them."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE, CELLS, MOST = 128, 3, 5
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "Count the shapes. Reply with a digit.<image>"


def draw(count: int, dice: random.Random) -> Image.Image:
    """Circles and squares, each somewhere in a cell of its own."""
    picture, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // CELLS
    pen = ImageDraw.Draw(picture)
    for place in dice.sample(range(CELLS**2), count):
        size = dice.randint(30, 34)
        x, y = (index * cell + dice.randint(3, cell - size - 3) for index in divmod(place, CELLS))
        dice.choice([pen.ellipse, pen.rectangle])((x, y, x + size, y + size), dice.choice(COLOURS))
    return picture


def write(folder: Path) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    for split, size in (("train", 160), ("test", 100)):
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(size):
                count, path = 1 + number % MOST, f"pictures/{split}-{number}.png"
                draw(count, dice).save(folder / path)
                print(json.dumps({"question": QUESTION, "image": path, "answer": str(count)}), file=file)


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
