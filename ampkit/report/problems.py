"""A corpus's problems as training tells them: the first of many, since ampkit-check has all."""

import logging
from collections.abc import Mapping, Sequence

from ampkit.errors import Problem, some_of

log = logging.getLogger(__name__)

_LISTED = 50


def report_excluded(problems: Mapping[str, Problem]) -> None:
    ordered = sorted(problems.items(), key=lambda item: item[1].place)
    for name, problem in ordered[:_LISTED]:
        log.warning("Excluded %s: %s", name, problem)
    if rest := [name for name, _ in ordered[_LISTED:]]:
        message = "Excluded %d more, for reasons that ampkit-check gives: %s."
        log.warning(message, len(rest), some_of(rest, _LISTED * 10))


def report_warnings(problems: Sequence[Problem]) -> None:
    for problem in problems[:_LISTED]:
        log.info("Warning: %s", problem)
    if len(problems) > _LISTED:
        log.info("ampkit-check lists %d more warnings.", len(problems) - _LISTED)
