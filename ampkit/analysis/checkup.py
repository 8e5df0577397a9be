"""A corpus's survey as text and as data."""

import statistics
from collections.abc import Iterable
from typing import Any

from ampkit.data.survey import Survey
from ampkit.errors import Problem

FORMAT_VERSION = 1


def listing(survey: Survey) -> str:
    """List every problem, one to a line, and sum the corpus up."""
    sections = {
        "Left out of training": _in_order(survey.excluded.values()),
        "Trained on, with a warning": _in_order(survey.warnings),
    }
    lines = []
    for title, problems in sections.items():
        lines += [f"\n{title}:", *(f"  {problem}" for problem in problems)] * bool(problems)
    return "\n".join([*lines, "", _outcome(survey)])


def record(survey: Survey) -> dict[str, Any]:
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
        "problems": problems,
    }


def _in_order(problems: Iterable[Problem]) -> list[Problem]:
    every = dict.fromkeys(each for problem in problems for each in problem.each())
    return sorted(every, key=lambda problem: problem.place)


def _row(problem: Problem, level: str, clip: str | None) -> dict[str, Any]:
    place = {"level": level, "clip": clip, "file": str(problem.file), "line": problem.line}
    return place | {"cause": problem.cause, "remedy": problem.remedy}


def _outcome(survey: Survey) -> str:
    lengths, total = list(survey.seconds.values()), len(survey.seconds) + len(survey.excluded)
    text = f"{len(lengths):,} of {total:,} {survey.unit}s can be trained on"
    if lengths:
        text += (
            f": {sum(lengths) / 60:,.1f} minutes, from {min(lengths):.1f} s to "
            f"{max(lengths):.1f} s, with a median of {statistics.median(lengths):.1f} s"
        )
    return f"{text}. Warnings: {len(_in_order(survey.warnings)):,}."
