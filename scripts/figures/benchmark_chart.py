"""Draw the results of scripts/benchmarks/benchmark.py.

python scripts/figures/benchmark_chart.py RESULTS.json CHART.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS, _THEIRS = "#1f77b4", "#a0a0a0"


def draw(results: dict[str, Any]) -> Figure:
    """Give each workload a row, with its time on the left and its memory on the right."""
    works = {name: result for name, result in results.items() if name != "hardware"}
    bars = [len(result["contenders"]) + 1 for result in works.values()]
    figure = Figure((10, 0.8 + 0.45 * sum(bars)), layout="constrained")
    rows = figure.subplots(len(works), 2, sharey="row", squeeze=False, height_ratios=bars)
    for (clock, memory), (name, result) in zip(rows, works.items(), strict=True):
        for who, facts in reversed(result["contenders"].items()):
            median, (low, high) = facts["seconds"]["median"], facts["seconds"]["quartiles"]
            colour = _OURS if who.startswith("ampkit") else _THEIRS
            bar = clock.barh(who, median, xerr=[[median - low], [high - median]], color=colour)
            clock.bar_label(bar, fmt="%.3g", padding=4)
            memory.bar_label(
                memory.barh(who, facts["peak_mb"], color=colour), fmt="%.0f", padding=4
            )
        clock.set_title(f"{name}: {result['vs_best']:.2f} times the best peer", loc="left")
        memory.set_title(
            f"in {result['memory_ratio']:.2f} of the fp32 peer's least memory", loc="left"
        )
        for axes in (clock, memory):
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
    rows[-1, 0].set_xlabel("Seconds a step: median and quartiles")
    rows[-1, 1].set_xlabel("Peak MB above idle")
    machine = results["hardware"]
    cpu = f"{machine['cpu']}, {machine['cpu_instructions']}, {machine['threads']} threads"
    figure.suptitle(machine["gpu"] or cpu)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.results.read_bytes())).savefig(options.chart, dpi=100)
