"""The guard: rewinds a run that has collapsed, with a lower learning rate, a limited number of times.

It keeps no state of its own. What it knows comes from the metrics, `changes.jsonl` and `rewinds.json`.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator

from common.config.guard import GuardConfig
from common.errors import RunError
from learner.algorithms import REPORTING
from learner.flow.state import State
from learner.monitoring.alerts import Alert
from learner.monitoring.history import Line
from learner.monitoring.stalls import Collapse, last_sound_version
from learner.rewind.checks import earliest_step
from learner.rewind.collapse import Trend
from learner.rewind.record import Change, Order, Rewinding, read_rewinds
from learner.storage.checkpoints import Checkpoints
from learner.storage.run_folder import RunFolder

_MOVES_THE_REWARD = re.compile(r"rewards|environment|data\.curriculum|sampling|algorithm\.\w+\.")
"""After a change of these settings, earlier steps are no measure of later ones."""
_RATE = "learner.learning_rate"


class Guard:
    """Does nothing unless the settings have a `guard` section."""

    def __init__(self, state: State, folder: RunFolder, checkpoints: Checkpoints) -> None:
        self._state, self._checkpoints, config = state, checkpoints, state.ledger.config
        self._settings = config.guard
        self._tries = [rewind for rewind in read_rewinds(folder.path) if rewind.collapse]
        self._changes = list(folder.read_lines("changes.jsonl"))
        start = max((c["step"] for c in self._changes if _MOVES_THE_REWARD.match(c["key"])), default=0)
        metric = "reward" if config.algorithm.needs.rewards else REPORTING[config.algorithm.name].objective
        if config.data.curriculum:  # `reward` falls when easy prompts retire
            metric = "curriculum/step_reward"
        self._trend = Trend(metric, (config.guard or GuardConfig()).window, start)
        for line in folder.read_lines("metrics.jsonl") if config.guard else ():
            if line["step"] > start:
                self._trend.add(line)

    def check_step(self, metrics: Line) -> None:
        if self._settings:
            self._trend.add(metrics)
            if self._trend.collapse:
                raise Collapse(f"The run has collapsed: {self._trend.collapse}.", self._trend.collapse)

    def spared_versions(self) -> list[int]:
        """The checkpoint from which the healthy step can be replayed. 0 stands for the starting model."""
        healthy = self._healthy_step()
        earlier = [version for version in self._checkpoints.versions() if version <= healthy]
        return [max(earlier, default=0)] if self._settings else []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Turn a collapse in the block into a rewind."""
        try:
            yield
        except Collapse as collapse:
            if not self._settings:
                raise
            raise Rewinding(self._order(collapse, self._settings)) from None

    def alert(self) -> Alert | None:
        """From a rewind until the run is a window beyond the step at which it collapsed."""
        if not (self._settings and self._tries):
            return None
        last, settings = self._tries[-1], self._settings
        if self._state.ledger.version >= last.from_step + settings.window:
            return None
        return Alert(
            "rewound",
            f"the guard has rewound the run {last.describe()}: {last.collapse}",
            f"That was try {len(self._tries)} of {settings.max_rewinds} (guard.max_rewinds). "
            f"The abandoned steps are in the run folder's {last.aside}.",
        )

    def _healthy_step(self) -> int:
        return max(0, min(self._trend.healthy_step, last_sound_version(self._state.ledger)))

    def _order(self, collapse: Collapse, settings: GuardConfig) -> Order:
        ledger = self._state.ledger
        first = earliest_step(ledger.config, self._state.journal, self._checkpoints)
        if first is None:
            raise RunError(f"The guard cannot rewind, because the checkpoints are damaged. {collapse}")
        step, rate = max(first, self._healthy_step()), ledger.config.learner.learning_rate
        if len(self._tries) >= settings.max_rewinds:
            command = shlex.join(["rollstream", "rewind", ledger.config.run.dir, "--to", str(step)])
            raise RunError(
                f"The guard has used up its tries (guard.max_rewinds is {settings.max_rewinds}), and the run "
                f"has collapsed again at a learning rate of {rate:g}: {collapse.symptom}. Look for another "
                f"cause in the samples, and then go back with `{command}`."
            )
        # If the rate has been raised since that step, the one that it had then is known to work.
        then = [c["old"] for c in self._changes if c["key"] == _RATE and c["step"] >= step and c["old"]]
        lower = min([float(f"{rate * settings.rate_factor:.6g}"), *then[:1]])
        change = Change(path=_RATE.split("."), old=rate, new=lower)
        return Order(number=ledger.rewinds + 1, step=step, changes=[change], collapse=collapse.symptom)
