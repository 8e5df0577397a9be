"""What all commands share: help, messages, and an exit status in place of a traceback."""

import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from ampkit.errors import TrainingDiverged, UsageError
from ampkit.report.console import console, printable, showing_messages

MISTAKE, DIVERGED, INTERRUPTED = 2, 3, 130


def run_command(
    command: Callable[[list[str]], None], help_text: str, argv: Sequence[str] | None
) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a redirected stream is often cp1252, and a song's name must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    if {"-h", "--help"} & set(arguments):
        console.print(help_text.strip())
        return 0
    try:
        with showing_messages():
            command(arguments)
    except UsageError as error:
        return _fail(f"Error: {error}", MISTAKE)
    except TrainingDiverged as error:
        return _fail(str(error), DIVERGED)
    except OSError as error:
        return _fail(f"Error: {error}. Check the path, its permissions and free space.", MISTAKE)
    except KeyboardInterrupt:
        return _fail("Stopped. What was finished is kept.", INTERRUPTED)
    return 0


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


def _fail(message: str, status: int) -> int:
    Console(stderr=True, soft_wrap=True).out(printable(message), style="red", highlight=False)
    return status
