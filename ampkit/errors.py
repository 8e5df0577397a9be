"""What ampkit raises, and the record in which readers describe a flaw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path


class TrainingDiverged(RuntimeError):
    """The skip budget is spent, or the trainer has no rollback left. No skipped step is kept."""


class UsageError(Exception):
    """A mistake that the user can mend. Commands print it without a traceback."""

    @staticmethod
    def in_place_of(error: BaseException, message: str) -> "UsageError":
        """Explain `error` in other words, and keep its notes, such as what was saved."""
        return UsageError("\n".join([message, *getattr(error, "__notes__", ())]))


@dataclass(frozen=True)
class Problem:
    """A flaw in one file. `remedy` says what was done about it, or what the user should do."""

    file: Path
    cause: str
    remedy: str
    line: int | None = None
    further: tuple["Problem", ...] = ()  # The same recording's other flaws, for `ampkit-check`.

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else str(self.file)
        more = f" ampkit-check lists {len(self.further)} more."
        return f"{place}: {self.cause}. {self.remedy}.{more * bool(self.further)}"

    @property
    def place(self) -> tuple[Path, int]:
        return self.file, self.line or 0

    @staticmethod
    def joined(*problems: "Problem") -> "Problem":
        first, *further = dict.fromkeys(each for problem in problems for each in problem.each())
        return replace(first, further=tuple(further))

    def each(self) -> list["Problem"]:
        return [replace(self, further=()), *self.further]


class BadFile(UsageError):
    """A file that cannot be used."""

    def __init__(self, file: Path, cause: str, remedy: str, line: int | None = None) -> None:
        # Passing the parts on lets the exception be pickled out of a worker process.
        super().__init__(file, cause, remedy, line)
        self.problem = Problem(file, cause, remedy, line)

    def __str__(self) -> str:
        return str(self.problem)

    @classmethod
    def of(cls, *problems: Problem) -> "BadFile":
        whole = Problem.joined(*problems)
        error = cls(whole.file, whole.cause, whole.remedy, whole.line)
        error.problem = whole
        return error


class NothingUsable(UsageError):
    """A corpus all of whose recordings are excluded."""

    def __init__(self, message: str, excluded: Mapping[str, Problem]) -> None:
        super().__init__(message)
        self.excluded = excluded


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `known`, or else lists them."""
    names = sorted(known)
    if close := get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def some_of(names: Sequence[str], most: int = 12) -> str:
    """List the first of `names` for a message, and count the others."""
    return ", ".join(names[:most]) + f", and {len(names) - most} more" * (len(names) > most)
