import pytest

from tests.support.models import make_tiny_encoder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return make_tiny_encoder(tmp_path_factory.mktemp("encoder"))
