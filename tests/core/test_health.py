import time

from common.health import STUCK_AFTER_S, report_health


def test_a_role_that_has_long_stood_still_no_longer_reports_health(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_HEALTH_FILE", str(tmp_path / "alive"))
    report_health(time.monotonic() - STUCK_AFTER_S - 1)
    assert not (tmp_path / "alive").exists()
    report_health(time.monotonic())
    assert (tmp_path / "alive").exists()
