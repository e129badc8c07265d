import pytest

from tests.support.gateway import VERIFIERS
from tests.support.models import make_tiny_model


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
