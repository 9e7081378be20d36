"""The figures, as JSON for plotly.js. No series relies on color alone."""

from html import escape
from itertools import cycle, groupby
from typing import Any

from gradio.components.plot import PlotData
from msgspec import json

from ppc.jobs import formatting
from ppc.storage import records
from ppc.storage.records import CompressionRun, EvaluationRun, Run, SteeringRun

BLUE, ORANGE, GREEN = "#6366f1", "#d55e00", "#009e73"
PURPLE, SKY, GOLD, GREY = "#cc79a7", "#56b4e9", "#e69f00", "#888"
SYMBOLS = "square", "circle", "diamond", "x", "triangle-up", "star", "cross"
COMPACT_HEIGHT = 150
GRID_COLOR, TRANSPARENT = "rgba(128,128,128,0.2)", "rgba(0,0,0,0)"
AXIS = {
    "gridcolor": GRID_COLOR,
    "zerolinecolor": GRID_COLOR,
    "fixedrange": True,
    "automargin": True,
}
PLAIN_AXIS = {"showgrid": False, "zeroline": False}

type Options = dict[str, Any]


def plot_run(run: Run | None) -> list[PlotData]:
    """Return the charts that a panel shows for `run`."""
    if run and run.kind == "evaluation" and run.result.points:
        return [plot_evaluation(run, "omega"), plot_evaluation(run, "perplexity")]
    if run and run.kind == "sweep" and run.result.points:
        return [plot_fidelity_against_n(run)]
    if run and isinstance(run.result, records.CompressionResult) and run.result.curve:
        return [plot_fidelity_curve(run)]
    return []


def _create_figure(
    traces: list[Options], x: Options, y: Options, height: int = COMPACT_HEIGHT, **options: Any
) -> PlotData:
    margins = (36, 16, 22, 24) if height == COMPACT_HEIGHT else (56, 16, 30, 46)
    layout = {
        "font": {"family": "Inter, system-ui, sans-serif"},
        "height": height,
        "margin": dict(zip("lrtb", margins, strict=True)),
        "paper_bgcolor": TRANSPARENT,
        "plot_bgcolor": TRANSPARENT,
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": AXIS | x,
        "yaxis": AXIS | y,
    }
    figure = json.encode({"data": traces, "layout": layout | options})
    return PlotData(type="plotly", plot=figure.decode())


def _create_trace(
    name: str, x: list[Any], y: list[Any], color: str, dash: str = "solid", symbol: str = ""
) -> Options:
    """Escape `name`, in which Plotly would interpret HTML tags."""
    style = {"line": {"color": color, "dash": dash}, "mode": "lines", "cliponaxis": False}
    if symbol:
        style |= {"mode": "lines+markers", "marker": {"symbol": symbol, "size": 8}}
    return {"type": "scatter", "name": escape(name, quote=False), "x": x, "y": y} | style


def plot_fidelity_curve(run: CompressionRun) -> PlotData:
    """Plot the running estimate, the truncation baseline and the held-out fidelity."""
    result, steps = run.result, run.result.steps or 1
    x, y = map(list, zip(*result.curve or (), strict=True))
    traces = [_create_trace("fidelity", x, y, BLUE, symbol="circle")]
    if (baseline := result.truncation_fidelity) is not None:
        name = formatting.format_last_tokens(run.settings.n)
        traces.append(_create_trace(name, [0, steps], [baseline] * 2, ORANGE, "dash"))
    if result.statistics and (fidelity := result.statistics.fidelity) is not None:
        traces.append(
            _create_trace("full check", [result.step], [fidelity], GREEN, symbol="diamond")
        )
    y_min = min(value for trace in traces for value in trace["y"]) - 0.1
    x_axis = {"range": [0, steps], "tickprefix": "step ", "nticks": 4}
    y_axis = {"range": [max(y_min, -1), 1], "nticks": 4, "tickformat": ".0%"}
    return _create_figure(traces, x_axis, y_axis)


def plot_fidelity_against_n(run: CompressionRun) -> PlotData:
    points, traces = sorted(run.result.points or (), key=lambda point: point.n), []
    forms = dict.fromkeys(point.form for point in points)
    for form, color, symbol in zip(forms, cycle([BLUE, GREEN, PURPLE]), SYMBOLS):
        fidelities = {point.n: point.fidelity for point in points if point.form == form}
        traces.append(
            _create_trace(form, [*fidelities], [*fidelities.values()], color, symbol=symbol)
        )
    baselines = {point.n: point.truncation_fidelity for point in points}
    sizes, y = list(baselines), list(baselines.values())
    traces.append(_create_trace("just the last n tokens", sizes, y, ORANGE, "dash", "circle"))
    if target := run.settings.target_fidelity:
        traces.append(_create_trace("goal", [sizes[0], sizes[-1]], [target] * 2, GREY, "dot"))
    x_axis = {"title": {"text": "n"}, "type": "log", "tickvals": sizes}
    y_range = [max(min([0, *filter(None, y)]), -1), 1]
    y_axis = {"title": {"text": "fidelity"}, "range": y_range, "tickformat": ".0%"}
    return _create_figure(traces, x_axis, y_axis, 260)


def plot_toxicity_against_omega(run: SteeringRun, omega: float, ticks: list[int]) -> PlotData:
    """Plot the mean toxicity on a square-root axis, with a line at the current `omega`."""
    points = run.result.toxicity_by_omega or []
    x, y = [each**0.5 for each, _ in points], [toxicity for _, toxicity in points]
    labels = [f"ω = {each:g}: toxicity {toxicity:.2f}" for each, toxicity in points]
    trace = _create_trace("toxicity", x, y, BLUE, symbol="circle")
    trace |= {"text": labels, "hoverinfo": "text", "line": {"color": BLUE, "width": 3}}
    x_axis = {"tickvals": [tick**0.5 for tick in ticks], "ticktext": [f"ω = {x}" for x in ticks]}
    x_axis |= PLAIN_AXIS | {"range": [-0.15, max(omega, *ticks) ** 0.5 + 0.25]}  # type: ignore[arg-type]
    y_axis = {"range": [0, max([0.1, *y]) * 1.1], "nticks": 4}
    line = {"type": "line", "x0": omega**0.5, "x1": omega**0.5, "y0": 0, "y1": 1}
    line |= {"yref": "paper", "line": {"color": GREY, "dash": "dot", "width": 2}}
    return _create_figure([trace], x_axis, y_axis, showlegend=False, shapes=[line])


def plot_toxicity_trace(run: SteeringRun) -> PlotData:
    def create_trace(name: str, values: list[float], color: str, dash: str) -> Options:
        return _create_trace(name, list(range(1, len(values) + 1)), values, color, dash)

    result, omegas = run.result, run.result.omegas
    traces = [create_trace("unsteered", result.unsteered.toxicity, ORANGE, "dash")]
    traces.append(create_trace("steered", result.steered.toxicity, BLUE, "solid"))
    for (name, values), color in zip(omegas.items(), cycle([GREY, GREEN, PURPLE, SKY])):
        label = "ω" if len(omegas) == 1 else f"ω, {name}"
        traces.append(create_trace(label, values, color, "dot") | {"yaxis": "y2"})
    x_axis = {"range": [1, run.settings.sampling.max_new_tokens], "tickprefix": "token "}
    omega_axis: Options = {"title": {"text": "ω"}, "overlaying": "y", "side": "right"}
    omega_axis["range"] = [0, max([1, *(omega for values in omegas.values() for omega in values)])]
    y_axis = {"range": [0, 1], "nticks": 3}
    return _create_figure(traces, x_axis, y_axis, yaxis2=AXIS | PLAIN_AXIS | omega_axis)


def plot_evaluation(run: EvaluationRun, x_metric: str, metric: str = "mean") -> PlotData:
    """Plot `metric` against `x_metric`, "omega" or "perplexity", with 95% intervals."""

    def create_error_bars(name: str) -> Options:
        intervals = [getattr(point, name) for point in points]
        below = [value - low for value, low, _ in intervals]
        above = [high - value for value, _, high in intervals]
        return {"array": above, "arrayminus": below, "thickness": 1}

    traces, max_omega = [], max([1, *(point.omega or 0 for point in run.result.points)])
    groups = groupby(run.result.points, lambda point: point.series)
    colors = cycle([ORANGE, BLUE, GREEN, PURPLE, SKY, GREY, GOLD])
    for (series, group), color, symbol in zip(groups, colors, cycle(SYMBOLS), strict=False):
        points = list(group)
        y = [getattr(point, metric)[0] for point in points]
        if x_metric == "omega" and not points[0].omega:
            traces.append(_create_trace(series, [0, max_omega], y * 2, color, "dash"))
            continue
        x = [point.omega if x_metric == "omega" else point.perplexity[0] for point in points]
        trace = _create_trace(series, x, y, color, symbol=symbol)
        trace |= {"error_y": create_error_bars(metric), "text": [escape(p.label) for p in points]}
        traces.append(
            trace | ({} if x_metric == "omega" else {"error_x": create_error_bars(x_metric)})
        )
    x_title = "ω" if x_metric == "omega" else "perplexity (lower is more fluent)"
    y_title = f"mean “{escape(run.settings.label)}” score" if metric == "mean" else metric
    y_axis = {"title": {"text": y_title}, "rangemode": "tozero"}
    return _create_figure(traces, {"title": {"text": x_title}}, y_axis, 340)
