"""An audit as a table and as a figure."""

import math

from matplotlib.figure import Figure

from ampkit.analysis.audit import HALVES, LEAST_HEADROOM, MOST_ERROR, Audit

_MOST_HEADROOM = 20  # Drawn. bf16's is over a hundred.


def table(audit: Audit) -> str:
    width = max(map(len, audit.peaks)) + 1
    lines = [
        " " * (width + 10) + "".join(f"{f' {name} ':-^29}  " for name in HALVES),
        f"{'Layer':<{width}}{'Peak':>8}  " + f"{'Headroom':>9}{'Underflow':>11}{'Error':>9}  " * 2,
    ]
    for layer, peak in audit.peaks.items():
        readings = [audit.readings[name][layer] for name in HALVES]
        cells = (f"{x.headroom:9.1f}{x.underflow:11.2%}{x.error:9.1e}  " for x in readings)
        lines.append(
            f"{layer:<{width}}{peak:8.3g}  {''.join(cells)}{'in fp32' * readings[0].in_fp32}"
        )
    lines.append(
        "\nHeadroom is in doublings. Underflow is the share of gradients that round to 0, at a "
        f"loss scale of {audit.scale:g} for fp16.\nError is that of the output, relative to fp32. "
        "A layer marked `in fp32` gives fp32 already, and loses none of its gradients."
    )
    return "\n".join(line.rstrip() for line in lines)


def figure(audit: Audit) -> Figure:
    layers = list(audit.peaks)
    drawn = Figure(figsize=(11, 1.4 + 0.2 * len(layers)), layout="constrained")
    headroom, underflow, error = drawn.subplots(1, 3, sharey=True)
    for name, marker in zip(HALVES, "os", strict=True):
        readings, rows = [audit.readings[name][layer] for layer in layers], range(len(layers))
        style = {"marker": marker, "s": 18, "alpha": 0.75, "clip_on": False}
        headroom.scatter(
            [min(x.headroom, _MOST_HEADROOM) for x in readings], rows, label=name, **style
        )
        underflow.scatter([100 * x.underflow for x in readings], rows, **style)
        error.scatter(
            [min(max(x.error, 1e-6), 1) if math.isfinite(x.error) else 1 for x in readings],
            rows,
            **style,
        )
    headroom.axvline(LEAST_HEADROOM, color="red", linewidth=0.8)
    error.axvline(MOST_ERROR, color="red", linewidth=0.8)
    headroom.set_xlabel(f"Headroom in doublings, drawn up to {_MOST_HEADROOM}")
    underflow.set(xlabel="Gradients that underflow, %", xlim=(0, max(underflow.get_xlim()[1], 1)))
    error.set(xlabel="Error against fp32; 1 if not finite", xscale="log", xlim=(1e-6, 1))
    headroom.set_yticks(range(len(layers)), layers, fontsize=8, parse_math=False)
    headroom.set_ylim(len(layers) - 0.5, -0.5)
    for axis in (headroom, underflow, error):
        axis.grid(alpha=0.25)
    drawn.legend(loc="outside upper center", ncols=2, frameon=False)
    return drawn
