import pytest

from tests.support.models import make_tiny_model


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """Its tokens are bytes, and tools and rooms take many."""
    return make_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)
