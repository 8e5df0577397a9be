"""Where nnsvs and ENUNU would make something else of a question file than its author meant."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ampkit.errors import BadFile, Problem
from ampkit.files import read_bytes
from ampkit.singing.contexts import fields_between
from ampkit.singing.questions import Question

# The fields that utaupy fills, by section. ENUNU's labels have `xx` in all others.
_FILLED = {
    "p": (*range(1, 7), *range(12, 16)),
    **dict.fromkeys("abc", (1, 2, 3)),
    **dict.fromkeys("df", (1, 5, 6, 7, 8)),
    "e": (1, 5, 6, 7, 8, *range(18, 26), 57, 58),
    "j": (3,),
}
_FIELD = re.compile(r"(/[A-J]:|\W|_)(?:\(.+\)|[^\W_]+(?:/\d+)?)(/[A-J]:|\W|_)")
_TYPED_INDEX = re.compile(r"#\s*(in_rest_idx|in_lf0_idx)\s*:\s*(\d{1,9})")


def quirks(path: Path, text: str, questions: Sequence[Question]) -> Iterator[Problem]:
    """Describe each kind of quirk once, at its first line."""
    lines = text.split("\n")

    def first(pattern: str, cause: str, remedy: str) -> list[Problem]:
        found = (n for n, line in enumerate(lines, start=1) if re.match(pattern, line))
        return [Problem(path, cause, remedy, line)] if (line := next(found, None)) else []

    mended = "It is read as meant, and mended in an export"
    if read_bytes(path).replace(b"\r\n", b"\n") != text.encode():
        yield Problem(path, "has a BOM or is not UTF-8, on which nnsvs crashes", mended)
    yield from first(
        r"\s+$|\s+\S|C?QS\t", "has a tab or stray space, on which nnsvs crashes", mended
    )
    cause = "has a space beside a comma, so nnsvs never matches that pattern"
    yield from first(r"\s*QS.*\{[^}]*(,\s|\s,)", cause, mended)
    cause = "names a question LL-, which nnsvs answers otherwise when it sings than in training"
    yield from first(r"\s*QS\s+\S*LL-", cause, mended)
    cause = "has a ? in a pattern, which is no wildcard"
    yield from first(r"\s*QS.*\{[^}]*\?", cause, "As in nnsvs, it matches only a question mark")
    cause = "asks for an interval, where -1 is both a semitone down and no note"
    yield from first(r"\s*CQS.*\[pm\]", cause, "As in nnsvs, the two are not told apart")
    cause = "has a C-VUV question, by whose name nnsvs can force voicing"
    yield from first(r"\s*QS\s+.?C-VUV_", cause, "Here it is an input like any other")
    if flaw := pitch_flaw(questions):
        yield Problem(path, flaw.cause, "It trains, but cannot be exported", flaw.line)
    if not questions[0].is_rest:
        cause = "does not start with the question for a rest, as nnsvs assumes"
        yield Problem(path, cause, "Here rests are found from the patterns", questions[0].line)
    found = {
        "in_rest_idx": [i for i, question in enumerate(questions) if question.is_rest],
        "in_lf0_idx": [i for i, question in enumerate(questions) if question.is_own_pitch],
    }
    for number, line in enumerate(lines, start=1):
        if (typed := _TYPED_INDEX.match(line)) and int(typed[2]) not in (true := found[typed[1]]):
            cause = f"gives {typed[1]} as {typed[2]}, but the patterns say {true or 'none'}"
            yield Problem(path, cause, "The patterns are followed", number)


def pitch_flaw(questions: Sequence[Question]) -> Problem | None:
    """nnsvs takes the first run of /D, /E and /F questions for pitches, and needs one after it."""
    numeric = [question for question in questions if question.numeric]
    leading = [q.patterns[0].startswith(("/D", "/E", "/F")) for q in numeric]
    count = leading.index(False) if False in leading else len(numeric)
    odd = next((q for i, q in enumerate(numeric) if q.is_pitch != (i < count)), None)
    if odd is None and count < len(numeric) and any(q.is_own_pitch for q in numeric):
        return None
    cause = "lacks what nnsvs needs: the pitch questions as its first CQS lines, and then another"
    remedy = r"Start them with {/D:(\NOTE)!}, {/E:(\NOTE)]} and {/F:(\NOTE)#}, and train again"
    return Problem(questions[0].source, cause, remedy, odd.line if odd else None)


def check_for_nnsvs(questions: Sequence[Question]) -> None:
    if flaw := pitch_flaw(questions):
        raise BadFile.of(flaw)


def unanswered_in_enunu(questions: Sequence[Question]) -> list[str]:
    """Name the questions that read a field which ENUNU's labels leave undefined."""

    def is_empty(pattern: str) -> bool:
        found = _FIELD.fullmatch(pattern.strip("*"))
        fields = fields_between(found[1], found[2]) if found else []
        return bool(fields) and not any(int(x[1:]) in _FILLED.get(x[0], ()) for x in fields)

    return [question.name for question in questions if all(map(is_empty, question.patterns))]
