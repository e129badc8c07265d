"""Tables and curves from the runs' metrics."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from .harness import Run

_T_95 = {3: 4.303, 5: 2.776, 8: 2.365, 10: 2.262}
"""Student's t, by the number of seeds."""


def held_out(runs: Sequence[Run], metric: str, *, before: bool = False) -> list[float]:
    return [run[0 if before else -1][f"eval/test/{metric}"] for run in runs]


def spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values):.3f}"


def difference(values: Sequence[float], baseline: Sequence[float]) -> str:
    """The mean difference, seed by seed, with its 95% interval."""
    gaps = [value - base for value, base in zip(values, baseline, strict=True)]
    mean, half = fmean(gaps), _T_95[len(gaps)] * stdev(gaps) / math.sqrt(len(gaps))
    return f"{mean:+.3f} ({mean - half:+.3f} to {mean + half:+.3f})"


def ratio(values: Sequence[float], baseline: Sequence[float]) -> str:
    """The geometric mean of the ratios, seed by seed, with its 95% interval."""
    logs = [math.log(value / base) for value, base in zip(values, baseline, strict=True)]
    mean, half = fmean(logs), _T_95[len(logs)] * stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(mean):.2f} ({math.exp(mean - half):.2f} to {math.exp(mean + half):.2f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


@contextmanager
def figure(path: Path, *titles: str, columns: int | None = None) -> Iterator[list[Any]]:
    """One panel per title, by default in one row."""
    # Not at the top: every forked role imports this module again.
    from matplotlib.figure import Figure
    from PIL import Image

    columns = columns or len(titles)
    rows = len(titles) // columns
    picture = Figure(figsize=(4.6 * columns, 3.3 * rows), layout="constrained")
    panels = list(picture.subplots(rows, columns, squeeze=False).flat)
    yield panels
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel=panel.get_xlabel() or "step")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(fontsize="small", frameon=False, ncols=1 + (len(panel.lines) > 4))
    picture.savefig(path, dpi=90)
    Image.open(path).quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)
    print(f"\nCurves: {path}")


def curve(panel: Any, runs: Sequence[Run], metric: str, window: int = 4, **style: Any) -> None:
    """Means over `window` steps: a line for the seeds' mean, and a band from the lowest to the highest."""
    steps, values = (
        np.array([[line[key] for line in run] for run in runs]).reshape(len(runs), -1, window).mean(2)
        for key in ("step", metric)
    )
    (line,) = panel.plot(steps[0], values.mean(0), **style)
    panel.fill_between(steps[0], values.min(0), values.max(0), color=line.get_color(), alpha=0.12, lw=0)
