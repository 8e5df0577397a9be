"""A corpus's durations, pitch range and coverage of symbols, in one figure."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ampkit.data.rarity import FEWEST
from ampkit.data.survey import Survey
from ampkit.report.lettering import lettering
from ampkit.singing.labels import note_name
from ampkit.singing.pitch import hz_to_midi, midi_to_log_hz

_MOST_SYMBOLS = 90  # Of more, the commonest and the rarest are drawn.
_USUAL, _RARE = "#3b6ea5", "#c0392b"


def figure(survey: Survey) -> Figure:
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


def _draw_pitch(axis: Axes, survey: Survey) -> None:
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


def _draw_symbols(axis: Axes, survey: Survey) -> None:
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
