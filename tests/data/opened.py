"""Finding out which files some code opens."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

_lists = []


def _note(event, arguments):
    if _lists and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
        _lists[-1].append(Path(os.fsdecode(arguments[0])))


sys.addaudithook(_note)  # A hook cannot be removed.


@contextmanager
def opened(*folders):
    """Yield a set, which gets the names of the files under `folders` that the block opens."""
    paths, names = [], set()
    _lists.append(paths)
    try:
        yield names
    finally:
        _lists.pop()
        names.update(x.name for x in paths if any(map(x.is_relative_to, folders)))
