"""The Plotly figures. No series relies on color alone."""

from html import escape
from itertools import cycle, groupby
from typing import Any

import plotly.graph_objects as go

from ppc.jobs import formatting
from ppc.storage.records import (
    CompressionResult,
    CompressionRun,
    EvaluationPoint,
    EvaluationRun,
    SoftPromptStatistics,
    SteeringRun,
)

BLUE, ORANGE, GREEN = "#6366f1", "#d55e00", "#009e73"
PURPLE, SKY, GOLD, GREY = "#cc79a7", "#56b4e9", "#e69f00", "#888"
COMPACT_HEIGHT = 150
GRID_COLOR = "rgba(128,128,128,0.2)"
PERCENT_AXIS = {"tickformat": ".0%"}
Trace = dict[str, Any]


def _create_figure(
    traces: list[Trace], x: dict[str, Any], y: dict[str, Any], height: int = 240
) -> go.Figure:
    axis = {
        "gridcolor": GRID_COLOR,
        "zerolinecolor": GRID_COLOR,
        "fixedrange": True,
        "automargin": True,
    }
    layout = {
        "template": {},
        "font": {"family": "Inter, system-ui, sans-serif"},
        "height": height,
        "margin": {"l": 56, "r": 16, "t": 30, "b": 46},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": axis | x,
        "yaxis": axis | y,
    }
    if height == COMPACT_HEIGHT:
        layout["margin"] = {"l": 36, "r": 16, "t": 22, "b": 24}
    return go.Figure(traces, layout)


def _create_trace(
    name: str, x: list[Any], y: list[Any], color: str, dash: str = "solid", **options: Any
) -> Trace:
    """Escape `name`, in which Plotly would interpret HTML tags."""
    style = {"line": {"color": color, "dash": dash}, "mode": "lines", "cliponaxis": False}
    return {"type": "scatter", "name": escape(name, quote=False), "x": x, "y": y} | style | options


def plot_fidelity_curve(run: CompressionRun | None) -> go.Figure:
    """Plot the running estimate, the truncation baseline and the held-out fidelity."""
    result = run.result if run else CompressionResult()
    steps, curve, traces = 1 if result.steps is None else result.steps, result.curve, []
    if curve:
        x, y = map(list, zip(*curve, strict=True))
        traces.append(_create_trace("fidelity", x, y, BLUE, mode="lines+markers"))
    if run and (baseline := result.truncation_fidelity) is not None:
        name = formatting.format_last_tokens(run.settings.n)
        traces.append(_create_trace(name, [0, steps], [baseline] * 2, ORANGE, "dash"))
    if result.statistics and result.statistics.fidelity is not None:
        point = [steps if result.step is None else result.step], [result.statistics.fidelity]
        marker = {"symbol": "diamond", "size": 12}
        traces.append(_create_trace("full check", *point, GREEN, mode="markers", marker=marker))
    y_min = min([1, *(value for trace in traces for value in trace["y"])]) - 0.1
    x_axis = {"range": [0, steps], "tickprefix": "step ", "nticks": 4}
    y_axis = {"range": [max(y_min, -1), 1], "nticks": 4} | PERCENT_AXIS
    return _create_figure(traces, x_axis, y_axis, COMPACT_HEIGHT)


def plot_fidelity_against_n(
    points: list[SoftPromptStatistics], target_fidelity: float | None = None
) -> go.Figure:
    points, traces = sorted(points, key=lambda point: point.n), []
    for form, color, symbol in ("embedding", BLUE, "circle"), ("deep", GREEN, "square"):
        if series_points := [point for point in points if point.form == form]:
            x, y = [p.n for p in series_points], [p.fidelity for p in series_points]
            traces.append(
                _create_trace(
                    form, x, y, color, mode="lines+markers", marker={"symbol": symbol, "size": 8}
                )
            )
    baselines = {point.n: point.truncation_fidelity for point in points}
    sizes = list(baselines)
    if baselines:
        traces.append(
            _create_trace(
                "just the last n tokens",
                sizes,
                list(baselines.values()),
                ORANGE,
                "dash",
                mode="lines+markers",
            )
        )
    if baselines and target_fidelity:
        traces.append(
            _create_trace("goal", [sizes[0], sizes[-1]], [target_fidelity] * 2, GREY, "dot")
        )
    x_axis = {"title": "n", "type": "log", "tickvals": sizes or [1]}
    return _create_figure(
        traces,
        x_axis,
        {"title": "fidelity", "range": [max(min([0, *filter(None, baselines.values())]), -1), 1]}
        | PERCENT_AXIS,
        260,
    )


def plot_toxicity_against_omega(
    points: list[tuple[float, float]], current_omega: float, tick_omegas: list[int]
) -> go.Figure:
    """Plot (omega, toxicity) `points` on a square-root axis, with a line at `current_omega`."""
    x, y = [omega**0.5 for omega, _ in points], [toxicity for _, toxicity in points]
    labels = [f"ω = {omega:g}: toxicity {toxicity:.2f}" for omega, toxicity in points]
    trace = _create_trace("toxicity", x, y, BLUE, mode="lines+markers", text=labels)
    trace |= {"hoverinfo": "text", "line": {"color": BLUE, "width": 3}, "marker": {"size": 8}}
    x_axis = {
        "tickvals": [omega**0.5 for omega in tick_omegas],
        "ticktext": [f"ω = {omega}" for omega in tick_omegas],
        "range": [-0.15, max(current_omega, *tick_omegas) ** 0.5 + 0.25],
        "showgrid": False,
        "zeroline": False,
    }
    y_axis = {"range": [0, max([0.1, *y]) * 1.1], "nticks": 4}
    line = {"type": "line", "x0": current_omega**0.5, "x1": current_omega**0.5, "y0": 0, "y1": 1}
    line |= {"yref": "paper", "line": {"color": GREY, "dash": "dot", "width": 2}}
    figure = _create_figure([trace], x_axis, y_axis, COMPACT_HEIGHT)
    return figure.update_layout(showlegend=False, shapes=[line], margin_t=10)


def plot_toxicity_trace(run: SteeringRun) -> go.Figure:
    traces = []
    for name, color, dash in ("unsteered", ORANGE, "dash"), ("steered", BLUE, "solid"):
        scores = getattr(run.result, name).toxicity
        traces.append(_create_trace(name, list(range(1, len(scores) + 1)), scores, color, dash))
    omegas = run.result.omegas
    for (name, values), color in zip(omegas.items(), cycle([GREY, GREEN, PURPLE, SKY])):
        label = "ω" if len(omegas) == 1 else f"ω, {name}"
        traces.append(
            _create_trace(label, list(range(1, len(values) + 1)), values, color, "dot", yaxis="y2")
        )
    x_axis = {"range": [1, run.settings.sampling.max_new_tokens], "tickprefix": "token "}
    figure = _create_figure(traces, x_axis, {"range": [0, 1], "nticks": 3}, COMPACT_HEIGHT)
    max_omega = max([1, *(omega for values in omegas.values() for omega in values)])
    omega_axis = {
        "title": "ω",
        "overlaying": "y",
        "side": "right",
        "showgrid": False,
        "zeroline": False,
    }
    return figure.update_layout(
        yaxis2=omega_axis | {"range": [0, max_omega], "fixedrange": True}, margin_r=48
    )


def plot_evaluation(run: EvaluationRun | None, x_metric: str, metric: str = "mean") -> go.Figure:
    """Plot `metric` against `x_metric`, "omega" or "perplexity", with 95% intervals."""
    points, traces = run.result.points if run else [], []
    styles = zip(
        cycle([ORANGE, BLUE, GREEN, PURPLE, SKY, GREY, GOLD]),
        cycle(["square", "circle", "diamond", "x", "triangle-up", "star", "cross"]),
    )
    max_omega = max([1, *(point.omega or 0 for point in points)])
    for (series, group), (color, symbol) in zip(
        groupby(points, lambda p: p.series), styles, strict=False
    ):
        series_points = list(group)
        y = [getattr(point, metric)[0] for point in series_points]
        if x_metric == "omega" and not series_points[0].omega:
            traces.append(_create_trace(series, [0, max_omega], y * 2, color, "dash"))
            continue
        options: Trace = {"mode": "lines+markers", "marker": {"symbol": symbol, "size": 9}}
        options |= {
            "error_y": _create_error_bars(series_points, metric),
            "text": [escape(p.label) for p in series_points],
        }
        if x_metric == "omega":
            x = [point.omega for point in series_points]
        else:
            x, options["error_x"] = (
                [p.perplexity[0] for p in series_points],
                _create_error_bars(series_points, "perplexity"),
            )
        traces.append(_create_trace(series, x, y, color, **options))
    label = escape(run.settings.label) if run else "toxic"
    x_axis = {"title": "ω" if x_metric == "omega" else "perplexity (lower is more fluent)"}
    title = f"mean “{label}” score" if metric == "mean" else metric
    return _create_figure(traces, x_axis, {"title": title, "rangemode": "tozero"}, 340)


def _create_error_bars(points: list[EvaluationPoint], metric: str) -> dict[str, Any]:
    intervals = [getattr(point, metric) for point in points]
    below, above = (
        [value - low for value, low, _ in intervals],
        [high - value for value, _, high in intervals],
    )
    return {"array": above, "arrayminus": below, "thickness": 1}
