"""The plot of step time against class count."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from benchmarks.model import Key, Results, Workload


def plot_class_count(workload: Workload, results: Results, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for contender in workload.contenders:
        points = [
            (case.arguments["classes"], results[key]["ms"])
            for case in workload.cases
            if (key := Key(case.title, contender.name, False)) in results
        ]
        if points:
            width = 3 if contender.role == "ours" else 1.3
            axes.loglog(*zip(*points, strict=True), "o-", linewidth=width, label=contender.name)
    axes.set(title=workload.title, xlabel="classes", ylabel="milliseconds per step")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
