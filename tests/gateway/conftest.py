import asyncio
import shutil

import pytest

from actors.environments.pool import EpisodeFailed
from actors.scoring.scorer import Scorer
from common.messages import Group, Scored, decode, encode
from tests.support.episodes import episodes_of
from tests.support.gateway import ROOT, VERIFIERS, Script
from tests.support.models import EOS, make_tiny_model


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """Its tokens are bytes, and tools take many."""
    return make_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture
def verifiers(tmp_path, monkeypatch):
    """The settings for `agents/sevens_env.py`, which play it on this machine."""
    if not VERIFIERS.exists():
        pytest.skip("run `make integrations`")
    monkeypatch.setenv("HOME", str(tmp_path))  # where it keeps its episodes' folders
    here = {"agent": {"runtime": {"type": "subprocess"}}}
    return {"verifiers": "sevens-env", "venv": str(VERIFIERS), "args": here}


@pytest.fixture
def play(tmp_path, long_model):
    """Plays the rows side by side, or `in_turn`. Each gives its scored group, or the error that failed it."""
    shutil.copy(ROOT / "tests" / "gateway" / "agents" / "plain.py", tmp_path)

    def run(environment, *rows, write=lambda prompt: "hello", rewards=(), in_turn=False, size=1, **sections):
        async def group(table, scorer, row):
            task = table.task(row, group_size=size)
            try:
                played = Group(task=task, completions=await table.episodes.play(Group(task=task)))
            except EpisodeFailed as error:
                return str(error)
            return decode(encode(Scored(group=played, scores=await scorer.score(played))), Scored)

        async def main():
            async with episodes_of(
                tmp_path, long_model, environment=environment, rewards=[*rewards], **sections
            ) as table:
                run.table, run.engine = table, Script(table.tokenizer, EOS, write)
                table.use(run.engine)
                scorer = Scorer(table.config, table.info.files())
                await scorer.start()
                try:
                    if in_turn:
                        return [await group(table, scorer, row) for row in rows]
                    return await asyncio.gather(*(group(table, scorer, row) for row in rows))
                finally:
                    await scorer.close()

        return asyncio.run(main())

    run.model = long_model
    return run
