"""Listing the files of a corpus."""

import os
from pathlib import Path

from ampkit.data.index import watch_folder, watch_kind
from ampkit.io import is_litter

# A run's folder holds generated samples, which are no recordings. It has the lock from its start,
# and a copy of it may have only the checkpoint.
_SIGNS_OF_A_RUN = (".ampkit-lock", "checkpoints/last.pt")


def files_under(root: Path) -> list[Path]:
    """Return the files in a folder and its subfolders, in order.

    Links are followed, and a folder that several paths lead to is read once. Runs' folders below
    `root`, and what an operating system left behind, are passed over.
    """
    files: list[Path] = []
    seen = set()
    watch_folder(root)
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(x for x in subfolders if not (is_litter(x) or _is_run(folder, x)))
        for name in subfolders:
            watch_folder(Path(folder, name))
        files += (Path(folder, name) for name in sorted(names) if not is_litter(name))
    return files


def _is_run(parent: str, name: str) -> bool:
    for sign in _SIGNS_OF_A_RUN:
        path = Path(parent, name, sign)
        # Unlike Path.exists, this does not raise for a folder that may not be opened.
        if os.path.exists(path):  # noqa: PTH110
            watch_kind(path)  # A sign that appears shows in its folder's stamp.
            return True
    return False
