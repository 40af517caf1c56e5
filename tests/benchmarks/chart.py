"""Draw a run's JSON: `python -m tests.benchmarks.chart RESULTS.json CHART.svg`, in the peers' environment."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tests.benchmarks.targets import is_met, measure_targets


def draw(results, file):
    measured = list(measure_targets(results))[::-1]
    leads = [ratio if target.more_is_better else 1 / ratio for target, ratio in measured]
    aims = [target.multiple if target.more_is_better else 1 / target.multiple for target, _ in measured]
    colours = ["#2a78b5" if is_met(*each) else "#d9822b" for each in measured]
    places = range(len(measured))

    figure = Figure(figsize=(10, 1.2 + 0.3 * len(measured)), layout="constrained")
    axes = figure.subplots()
    axes.barh(places, [lead - 1 for lead in leads], left=1, color=colours, height=0.65)
    axes.scatter(aims, places, marker="|", color="black", s=170, zorder=3)
    for place, lead, aim in zip(places, leads, aims, strict=True):
        axes.text(1.08 * max(lead, aim, 1), place, f"{lead:.3g}x", va="center", fontsize=9)
    axes.set_yticks(places, [f"{target.row}: {target.peer}" for target, _ in measured], fontsize=9)
    axes.set_xscale("log")
    axes.set_xlim(0.8 * min(*leads, *aims, 1), 1.7 * max(*leads, *aims))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Times better than the peer. A tick is our target; orange misses it.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
