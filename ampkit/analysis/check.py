"""A corpus's report as text, as data and as a figure."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ampkit.data.stats import FEWEST, CorpusReport
from ampkit.errors import Problem
from ampkit.report.figures import lettering
from ampkit.singing.labels import note_name
from ampkit.singing.score.melody import hz_to_midi, midi_to_log_hz

FORMAT_VERSION = 1


# The most symbols to plot. With more, only the commonest and the rarest are shown.
_MOST_SYMBOLS = 90
_MOST_SPEAKERS = 20  # To print. check.json has them all.
_USUAL, _RARE = "#3b6ea5", "#c0392b"


def listing(survey: CorpusReport) -> str:
    """Show how the corpus was read, list every problem, one to a line, and sum the corpus up."""
    classes = survey.phoneme_classes
    sections: dict[str, Sequence[object]] = {
        **survey.understood,
        "Speakers": _speakers(survey.speakers),
        "Phonemes": [f"{name}: {' '.join(x) or 'none'}" for name, x in classes.items()],
        "Left out of training": _in_order(survey.excluded.values()),
        "Trained on, with a warning": _in_order(survey.warnings),
    }
    lines = []
    for title, rows in sections.items():
        if rows:
            lines += [f"\n{title}:", *(f"  {row}" for row in rows)]
    return "\n".join([*lines, "", _outcome(survey)])


def record(survey: CorpusReport) -> dict[str, Any]:
    problems = [
        *(
            _row(problem, "error", name)
            for name, whole in sorted(survey.excluded.items())
            for problem in whole.each()
        ),
        *(_row(problem, "warning", None) for problem in _in_order(survey.warnings)),
    ]
    return {
        "format_version": FORMAT_VERSION,
        "clips_usable": len(survey.seconds),
        "clips_excluded": len(survey.excluded),
        "seconds": sum(survey.seconds.values()),
        "symbols": dict(sorted(survey.symbols.items())),
        "speakers": dict(sorted(survey.speakers.items())),
        "phoneme_classes": {name: list(x) for name, x in survey.phoneme_classes.items()},
        "problems": problems,
    }


def _speakers(counts: Mapping[str, int]) -> list[str]:
    """List the speakers that have the most recordings, and sum up the others."""
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    rows = [f"{name}: {count:,}" for name, count in ranked[:_MOST_SPEAKERS]]
    others = [count for _, count in ranked[_MOST_SPEAKERS:]]
    if others:
        rows.append(f"{len(others):,} more, which check.json lists: {sum(others):,}")
    return rows


def _in_order(problems: Iterable[Problem]) -> list[Problem]:
    every = dict.fromkeys(each for problem in problems for each in problem.each())
    return sorted(every, key=lambda problem: problem.place)


def _row(problem: Problem, level: str, clip: str | None) -> dict[str, Any]:
    place = {"level": level, "clip": clip, "file": str(problem.file), "line": problem.line}
    return place | {"cause": problem.cause, "remedy": problem.remedy}


def _outcome(survey: CorpusReport) -> str:
    lengths, total = list(survey.seconds.values()), len(survey.seconds) + len(survey.excluded)
    text = f"{len(lengths):,} of {total:,} {survey.unit}s can be trained on"
    if lengths:
        text += (
            f": {sum(lengths) / 60:,.1f} minutes, from {min(lengths):.1f} s to "
            f"{max(lengths):.1f} s, with a median of {statistics.median(lengths):.1f} s"
        )
    return f"{text}. Warnings: {len(_in_order(survey.warnings)):,}."


def figure(survey: CorpusReport) -> Figure:
    drawn = Figure(figsize=(12, 7), layout="constrained")
    axes = drawn.subplot_mosaic([["durations", "pitch"], ["symbols", "symbols"]])
    axes["durations"].hist(list(survey.seconds.values()), 30, color=_USUAL)
    axes["durations"].set(
        title="Durations", xlabel="Seconds that are trained on", ylabel=f"{survey.unit.title()}s"
    )
    axes["durations"].yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    _draw_pitch(axes["pitch"], survey)
    _draw_symbols(axes["symbols"], survey)
    return drawn


def _draw_pitch(axis: Axes, survey: CorpusReport) -> None:
    axis.set(title="Pitch range", ylabel="Share of voiced frames, %")
    sources = {name: hz_to_midi(np.array(hz)) for name, hz in survey.pitches.items() if hz}
    if not sources:
        return
    low, high = np.round(np.percentile(np.concatenate(list(sources.values())), [0.1, 99.9]))
    edges = np.arange(low - 2.5, high + 3)
    shares = (100 * np.histogram(midi, edges)[0] / len(midi) for midi in sources.values())
    steps = [axis.stairs(share, edges, linewidth=1.5) for share in shares]
    legend = axis.legend(steps, ["x"] * len(steps), frameon=False)
    for text, name in zip(legend.get_texts(), sources, strict=True):
        text.set(**lettering(name))
    notes = np.arange(low - 2, high + 3)[:: len(edges) // 9 + 1]
    pairs = zip(notes, np.exp(midi_to_log_hz(notes)), strict=True)
    axis.set_xticks(notes, [f"{note_name(int(note))}\n{hz:.0f} Hz" for note, hz in pairs])


def _draw_symbols(axis: Axes, survey: CorpusReport) -> None:
    ranked = sorted(survey.symbols.items(), key=lambda item: (-item[1], item[0]))
    title = f"Coverage of {len(ranked)} {'phonemes' if survey.unit == 'song' else 'symbols'}"
    if len(ranked) > _MOST_SYMBOLS:
        ranked = ranked[: _MOST_SYMBOLS // 2] + ranked[-_MOST_SYMBOLS // 2 :]
        title += ": the commonest and the rarest"
    counts = [count for _, count in ranked]
    colours = [_RARE if count < FEWEST else _USUAL for count in counts]
    axis.bar(range(len(ranked)), counts, color=colours, log=True)
    axis.set(title=title, ylabel=f"Uses; red under {FEWEST}", xlim=(-1, len(ranked)))
    axis.set_ylim(bottom=0.5)
    labels = [lettering("space" if symbol == " " else symbol) for symbol, _ in ranked]
    axis.set_xticks(range(len(ranked)), [label["text"] for label in labels])
    for tick, label in zip(axis.get_xticklabels(), labels, strict=True):
        tick.set(**label, size=9, rotation=90 if len(label["text"]) > 2 else 0)
