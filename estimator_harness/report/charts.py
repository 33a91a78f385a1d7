"""The report's charts, as SVG from Matplotlib. Text stays text: none is read as mathematics."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from estimator_harness.config import ranges
from estimator_harness.report.curves import Curve
from estimator_harness.storage.search import show_value

# The style sheet has the same colours.
_BLUE, _ORANGE, _GREY, _GREEN, _RED = "#2563a8", "#d9730d", "#9aa3ad", "#1a7f4b", "#c0392b"
_STATE_COLOURS = {"completed": _BLUE, "pruned": _GREY, "failed": _RED}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
    "legend.frameon": False,
}
_MAX_LABEL, _MAX_TICKS, _MAX_MARKERS = 24, 20, 60
_numbers = itertools.count()


class _Chart:
    def __init__(self, width: float) -> None:
        self.figure = Figure((width, 3), layout="constrained")
        self.axes = self.figure.subplots()
        self.svg = Markup()


@contextlib.contextmanager
def _chart(width: float = 5.2) -> Iterator[_Chart]:
    # The salt keeps the ids of a page's charts apart.
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({**_STYLE, "svg.hashsalt": str(next(_numbers))})
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The browser draws them.
        chart = _Chart(width)
        yield chart
        handles, labels = chart.axes.get_legend_handles_labels()
        if once := dict(zip(labels, handles, strict=True)):
            chart.figure.legend(once.values(), once.keys(), loc="outside upper right", ncols=5)
        text = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        chart.figure.savefig(text, format="svg", metadata=no_metadata)
        chart.svg = Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _draw(axes: Any, curve: Curve, **style: Any) -> None:
    marker = "o" if len(curve.steps) <= _MAX_MARKERS else None
    axes.plot(curve.steps, curve.values, **{"marker": marker, "ms": 3, "lw": 1.3, **style})


def _finish_over_steps(axes: Any, curves: Sequence[Curve]) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    values = np.concatenate([[], *(curve.values for curve in curves)])
    values = values[~np.isnan(values)]
    if values.size and values.min() > 0 and values.max() > 50 * values.min():
        axes.set_yscale("log")
        _plain_ticks(axes.yaxis)


def _plain_ticks(axis: Any) -> None:
    """A log axis writes its powers as mathematics, which is turned off."""
    low, high = axis.get_view_interval()
    if high < 30 * low:
        axis.set_major_locator(ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def history(curves: Mapping[str, Curve], best_step: int | None, restarts: Sequence[int]) -> Markup:
    """One metric of a run. `curves` are by their kind."""
    with _chart() as chart:
        for kind, curve in curves.items():
            is_training = kind == "train"
            label, colour = ("training", _BLUE) if is_training else ("validation", _ORANGE)
            _draw(chart.axes, curve, label=label, color=colour)
        if best_step is not None:
            chart.axes.axvline(best_step, color=_GREEN, lw=1.2, label="best step", gid="best-step")
        for step in sorted(set(restarts)):
            chart.axes.axvline(
                step, color=_GREY, ls="--", lw=1, label="restart", gid=f"restart-{step}"
            )
        _finish_over_steps(chart.axes, list(curves.values()))
    return chart.svg


def trials(curves: Sequence[tuple[dict[str, Any], Curve]], best: int | None) -> Markup:
    """Each trial's metric. The first in `curves` is drawn on top."""
    with _chart(10.6) as chart:
        for trial, curve in reversed(curves):
            is_best = trial["number"] == best
            _draw(
                chart.axes,
                curve,
                label=f"best: trial {best}" if is_best else trial["state"],
                color=_GREEN if is_best else _STATE_COLOURS.get(trial["state"], _ORANGE),
                lw=2.2 if is_best else 1,
                gid=f"trial-{trial['number']}",
            )
        _finish_over_steps(chart.axes, [curve for _, curve in curves])
    return chart.svg


def line_of(number: int) -> tuple[str, str]:
    """The colour and the dashes of a compared run, as both CSS and Matplotlib take them."""
    colours = matplotlib.color_sequences["tab10"]
    return to_hex(colours[number % len(colours)]), "dashed" if number >= len(colours) else "solid"


def overlaid(curves: Mapping[int, Curve]) -> Markup:
    """One metric of several runs. `curves` are by the run's number."""
    with _chart() as chart:
        for number, curve in curves.items():
            colour, dashes = line_of(number)
            _draw(chart.axes, curve, color=colour, ls=dashes, gid=f"run-{number}")
        _finish_over_steps(chart.axes, list(curves.values()))
    return chart.svg


def calibration(curves: Mapping[str, Sequence[tuple[float, float]]]) -> Markup:
    """Each model's mean outcome against its mean prediction. The first is drawn on top."""
    with _chart() as chart:
        values = [value for points in curves.values() for point in points for value in point]
        ends = [min(values, default=0), max(values, default=1)]
        chart.axes.plot(ends, ends, color=_GREY, ls="--", lw=1, label="calibrated")
        for (label, points), colour in reversed(
            [*zip(curves.items(), (_BLUE, _ORANGE), strict=False)]
        ):
            across, up = np.reshape(points, (-1, 2)).T
            chart.axes.plot(across, up, "o-", ms=3, lw=1.3, color=colour, label=label, gid=label)
        chart.axes.set(xlabel="mean prediction", ylabel="mean outcome")
    return chart.svg


def against(
    value_range: ranges.Range, scored: Sequence[dict[str, Any]], best: int | None
) -> Markup:
    """The trials' scores against one hyperparameter."""
    with _chart(3.5) as chart:
        for state, colour in (("pruned", _GREY), ("completed", _BLUE), ("best", _GREEN)):
            group = [t for t in scored if state == ("best" if t["number"] == best else t["state"])]
            across = [trial["drawn"][value_range.name] for trial in group]
            if group:
                scores = [trial["score"] for trial in group]
                chart.axes.scatter(across, scores, s=26, color=colour, label=state)
        if value_range.values:
            ticks = range(0, len(value_range.values), -(-len(value_range.values) // _MAX_TICKS))
            labels = [_shortened(show_value(value_range.values[index])) for index in ticks]
            is_crowded = len("".join(labels)) > 30
            slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if is_crowded else {}
            chart.axes.set_xticks(ticks, labels, **slant)
            chart.axes.set_xlim(-0.5, len(value_range.values) - 0.5)
        elif value_range.type == ranges.LOG:
            chart.axes.set_xscale("log")
            _plain_ticks(chart.axes.xaxis)
        elif value_range.type == ranges.INT:
            chart.axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    return chart.svg


def _shortened(label: str) -> str:
    return label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 1]}…"
