"""The time of 1 episode and of 32 at once, when each makes three calls of a tool that takes a second.

The processes, the parsing and the tools are real. The replies are scripted, which sets sampling aside.
"""

import asyncio
import tempfile
import time
from pathlib import Path

from tests.support.episodes import Scripted, episodes_of, tool_call
from tests.support.models import make_tiny_model

TOOLS = '''
import asyncio, time

def plain(n: int):
    """Block for a second."""
    time.sleep(1)

async def waiting(n: int):
    """Wait for a second."""
    await asyncio.sleep(1)
'''


async def measure(folder: Path, tool: str) -> None:
    environment = {"tools": [f"tools.py:{tool}"]}
    async with episodes_of(folder, folder / "model", environment=environment) as table:
        for label, size in (("1 episode", 1), ("32, in new processes", 32), ("32 again", 32)):
            table.use(Scripted(table.tokenizer, [*[tool_call(tool, n=1)] * 3, "done"]))
            began = time.monotonic()
            completions = await table.play(group_size=size)
            assert all(len(each.episode.turns) == 4 for each in completions)
            print(f"{tool:8} {label:22} {time.monotonic() - began:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_tiny_model(folder / "model", max_position_embeddings=2048)
        (folder / "tools.py").write_text(TOOLS)
        for tool in ("plain", "waiting"):
            asyncio.run(measure(folder, tool))


if __name__ == "__main__":
    main()
