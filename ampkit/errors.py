"""ampkit's exceptions, and `Problem`, which describes something wrong in a user's file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path


class TrainingDiverged(RuntimeError):
    """Too many steps were skipped, or the trainer has used all its rollbacks.

    The skipped steps were undone, so they have not changed the weights.
    """


class UsageError(Exception):
    """A mistake that the user can fix. Commands print it without a traceback."""


def in_place_of(error: BaseException, message: str) -> UsageError:
    """Return a replacement for `error` that keeps its notes, such as which step was saved."""
    return UsageError("\n".join([message, *getattr(error, "__notes__", ())]))


@dataclass(frozen=True)
class Problem:
    """A flaw in one file. `remedy` says what was done about it, or what the user should do."""

    file: Path
    cause: str
    remedy: str
    line: int | None = None
    further: tuple["Problem", ...] = ()  # Other problems of the same recording.

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else str(self.file)
        text = f"{place}: {self.cause}. {self.remedy}."
        if self.further:
            text += f" ampkit-check lists {len(self.further)} more."
        return text

    @property
    def place(self) -> tuple[Path, int]:
        """The file and line, as a sort key."""
        return self.file, self.line or 0

    @staticmethod
    def joined(*problems: "Problem") -> "Problem":
        """Merge problems into the first one's `further`, dropping duplicates."""
        first, *further = dict.fromkeys(each for problem in problems for each in problem.each())
        return replace(first, further=tuple(further))

    def each(self) -> list["Problem"]:
        """Return this problem and its `further` ones as a flat list."""
        return [replace(self, further=()), *self.further]


class BadFile(UsageError):
    """Raised for a file that cannot be used. `problem` holds the place, cause and remedy."""

    def __init__(self, file: Path, cause: str, remedy: str, line: int | None = None) -> None:
        # Pass every argument to the base class, so that the exception can be pickled out of a
        # worker.
        super().__init__(file, cause, remedy, line)
        self.problem = Problem(file, cause, remedy, line)

    def __str__(self) -> str:
        return str(self.problem)

    @classmethod
    def of(cls, *problems: Problem) -> "BadFile":
        """Build one error from several problems."""
        whole = Problem.joined(*problems)
        error = cls(whole.file, whole.cause, whole.remedy, whole.line)
        error.problem = whole
        return error


class NothingUsable(UsageError):
    """Raised when every recording in a corpus is excluded. `excluded` gives the reasons."""

    def __init__(self, message: str, excluded: Mapping[str, Problem]) -> None:
        super().__init__(message)
        self.excluded = excluded


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `known`, or else lists them."""
    names = sorted(known)
    close = get_close_matches(word, names, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def some_of(names: Sequence[str], most: int = 12) -> str:
    """List the first of `names` for a message, and count the others."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f", and {len(names) - most} more"
    return text
