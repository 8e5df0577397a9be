"""What all commands share: help, messages, and an exit status in place of a traceback."""

import errno
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from ampkit import outputs
from ampkit.cli.overrides import given_value, key_of
from ampkit.errors import TrainingDiverged, UsageError
from ampkit.report.console import console, printable, showing_messages

CRASHED, MISTAKE, DIVERGED, INTERRUPTED = 1, 2, 3, 130
# The keys of every command that opens a run.
RUN_KEYS_HELP = """  run             the folder that ampkit-train made
  recipe          FILE.py:CLASS, if the run is of your own recipe
  checkpoint      best (the default), last, or a .pt file
  device          auto (the default), cpu, cuda or cuda:N
  overwrite       true replaces files that ampkit did not write, or that were edited since"""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class JobsCrashed(Exception):
    """Raised after a sweep in which a job hit a bug or was killed. The job has said which."""


def run_command(
    command: Callable[[list[str]], None], help_text: str, argv: Sequence[str] | None
) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if hasattr(sys.stdout, "reconfigure"):
        # Escape what stdout cannot encode, so that a song's name cannot end a run. On Windows, a
        # redirected stream is often cp1252.
        sys.stdout.reconfigure(errors="backslashreplace")
    if {"-h", "--help"} & set(arguments):
        console.print(help_text.strip())
        return 0
    try:
        with showing_messages(), outputs.overwriting(_wants_overwrite(arguments)):
            command([argument for argument in arguments if key_of(argument) != "overwrite"])
    except JobsCrashed as error:
        return _fail(f"Error: {error}", CRASHED)
    except TrainingDiverged as error:
        return _fail(str(error), DIVERGED)
    except (UsageError, OSError) as error:
        mistake = as_mistake(error)
        if mistake is None:
            raise
        return _fail(f"Error: {mistake}", MISTAKE)
    except KeyboardInterrupt as stop:
        return _fail(f"{str(stop) or 'Stopped'}. What was finished is kept.", INTERRUPTED)
    return 0


def as_mistake(error: BaseException) -> str | None:
    """Word an error that the user can fix. Return None for one that needs its traceback."""
    if isinstance(error, UsageError):
        return _with_notes(error)
    if isinstance(error, OSError) and (error.filename is not None or error.errno in _DISK_ERRORS):
        return _with_notes(error, ". Check the path, its permissions and free space.")
    return None


def figure_path(out: Path, stem: str) -> Path:
    """Name a figure, whose numbers go beside it as .json. `out` is either file, or a folder."""
    if out.suffix.lower() in (".png", ".json"):
        return json_path(out.with_suffix(".json")).with_suffix(".png")
    if out.is_file() or (out.suffix[1:].isalpha() and not out.is_dir()):
        raise UsageError(f"out={out} must end in .png or .json, or be a folder.")
    return out / f"{stem}.png"


def json_path(out: Path) -> Path:
    if out.suffix.lower() != ".json" or out.is_dir():
        raise UsageError(f"out={out} must be a file that ends in .json, such as scores.json.")
    if out.name == "summary.json" and out.with_name("checkpoints").is_dir():
        raise UsageError(f"out={out} is the run's own summary. Name another file.")
    return out


def _wants_overwrite(arguments: Sequence[str]) -> bool:
    """Read `overwrite` from the command line. It is never stored, so a resume needs it again."""
    value = given_value(arguments, "overwrite")
    if value is not None and value.lower() not in ("true", "false"):
        raise UsageError(f"overwrite must be true or false, not {value!r}.")
    return value is not None and value.lower() == "true"


def _with_notes(error: BaseException, remedy: str = "") -> str:
    return "\n".join([f"{error}{remedy}", *getattr(error, "__notes__", ())])


def _fail(message: str, status: int) -> int:
    Console(stderr=True, soft_wrap=True).out(printable(message), style="red", highlight=False)
    return status
