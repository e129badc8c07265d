import pytest

from tests.support.weights import Rig


@pytest.fixture
def rig(redis_server, tmp_path):
    rig = Rig(redis_server, tmp_path)
    yield rig
    rig.close()
