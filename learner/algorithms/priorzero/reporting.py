"""PriorZero on the dashboard and in the results."""

from ..reporting import Chart, Reporting

_LOSSES = {"priorzero/(supervised|return)_loss": r"\1"}
_WORLD_LOSSES = {"world_model/(.+)_loss": r"\1"}
_PREDICTIONS = {"world_model/(.+)_(error|accuracy|overlap)": r"\1 \2"}
_TIMES = {"perf/(.+)_s_per_turn": r"\1"}
REPORTING = Reporting(
    held_out=["search/reward", "uniform_search/reward", "random/reward"],
    charts=[
        Chart("Learning", "PriorZero's losses", "Before their weights.", _LOSSES),
        Chart("Learning", "The world model's losses", "Before their weights.", _WORLD_LOSSES),
        Chart("Learning", "The world model's predictions", "Of turns not yet trained on.", _PREDICTIONS),
        Chart("Learning", "Seconds per turn", "A generator's time for choosing an action.", _TIMES),
    ],
)
