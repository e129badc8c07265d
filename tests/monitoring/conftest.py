import pytest

from tests.support.browser import chromium, own_dashboard


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Of a dashboard on `tmp_path`, which the test fills as a learner would."""
    monkeypatch.setattr("rollstream.dashboard.server._LINGER_S", 0)
    with own_dashboard(tmp_path) as url:
        yield f"{url}/"
