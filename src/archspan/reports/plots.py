"""Curves over the steps, as SVG. They hold none of a user's text: the page names the runs."""

import io
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from archspan.reports.runs import SPEEDS, Column, Metrics

TITLES = {
    "loss": "Loss",
    "val_loss": "Validation loss",
    "step_time": "Step time in seconds, after the first step",
    "tflops_per_gpu": "TFLOP/s per GPU, after the first step",
    "tokens_per_s": "Tokens/s, after the first step",
}
COLORS = "#1f6fb4 #e8710a #2a9440 #d62f39 #8a5cc2 #8c564b #d957b0 #666f78 #9c9c12 #12a5b8".split()  # noqa: SIM905
DASHES = ("solid", "dashed", "dotted")
BUCKETS = 400  # about a plot's width in points
FEW = 25  # points that still get a marker each


def pen(number: int) -> tuple[str, str]:
    """The colour and the dashes of a curve, in words that matplotlib and CSS share."""
    return COLORS[number % len(COLORS)], DASHES[number // len(COLORS) % len(DASHES)]


def thinned(steps: Column, values: Column) -> tuple[Column, Column]:
    """Keeps both ends, and the lowest and the highest point of each stretch, so that no spike is lost."""
    if len(values) <= 2 * BUCKETS:
        return steps, values
    parts = np.array_split(np.arange(len(values)), BUCKETS)
    extremes = [part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)]
    kept = np.unique([0, *extremes, len(values) - 1])
    return steps[kept], values[kept]


def plots(curves: Mapping[int, Metrics]) -> Iterator[tuple[str, str]]:
    """Up to four titles and pictures. The curve of run N is a group whose id begins with `run-N-`."""
    keys = [key for key in TITLES if any(_shown(metrics, key).any() for metrics in curves.values())]
    return ((TITLES[key], _plot(curves, key)) for key in keys[:4])


def _shown(metrics: Metrics, key: str) -> NDArray[np.bool_]:
    """The first step compiles, and its speed would flatten all the others."""
    return np.isfinite(metrics[key]) & (metrics["step"] > (key in SPEEDS))


def _plot(curves: Mapping[int, Metrics], key: str) -> str:
    from matplotlib import style, ticker  # a second to import, so only once there is something to draw
    from matplotlib.figure import Figure

    look = {"svg.fonttype": "none", "svg.hashsalt": key, "axes.spines.top": False, "axes.spines.right": False}
    with style.context(["default", look | {"axes.grid": True, "grid.color": "#e6e8eb", "axes.edgecolor": "#9aa1a9"}]):
        figure, low, high = Figure(figsize=(6.4, 3.6), layout="constrained"), np.inf, 0.0
        axes = figure.subplots()
        for order, (number, metrics) in enumerate(curves.items()):
            (color, dashes), finite, lost = pen(order), _shown(metrics, key), np.isinf(metrics[key])
            steps, values = thinned(metrics["step"][finite], metrics[key][finite])
            low, high, dot = values.min(initial=low), values.max(initial=high), "." * (len(steps) <= FEW)
            axes.plot(steps, values, color=color, ls=dashes, lw=1.3, marker=dot, gid=f"run-{number}-{key}")
            if lost.any():  # crosses along the top edge
                marks = thinned(metrics["step"][lost], np.ones(lost.sum()))
                edge, name = axes.get_xaxis_transform(), f"run-{number}-{key}-lost"
                axes.plot(*marks, "x", color=color, transform=edge, clip_on=False, gid=name)
        if low > 0 and high > 10 * low:  # or one spike would flatten the rest
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
        elif key in SPEEDS and high:  # from zero, so that jitter looks as small as it is
            axes.set_ylim(0, 1.05 * high)
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set_xlabel("step")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
