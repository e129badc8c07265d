"""`python -m benchmarks.mutations` takes minutes. This only keeps its table true to the source."""

from benchmarks.mutations.breaks import BREAKS
from benchmarks.mutations.trial import ROOT, unmatched


def test_every_break_still_fits_the_source():
    assert unmatched(ROOT, BREAKS) == [], "update benchmarks/mutations/breaks.py"


def test_a_text_or_a_test_that_is_gone_is_reported():
    first = next(iter(BREAKS.values()))
    stale = {"a": first._replace(text="no such text"), "b": first._replace(test=f"{first.test}_renamed")}
    assert [fault[0] for fault in unmatched(ROOT, stale)] == ["a", "b"]
