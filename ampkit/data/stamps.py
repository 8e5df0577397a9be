"""Stamps: short texts that change whenever a file or a folder does, and that are quick to take.

A file's stamp is made as in git's index. Paths are plain strings, since a corpus has many.
"""

import hashlib
import os
import stat
import time

from ampkit import limits

BY_CONTENT = "sha256:"  # This begins the stamp of a file that had to be read.

# Windows reports the time at which a file was created in place of its change time.
_HAS_CHANGE_TIME = os.name != "nt"
# FAT, exFAT and many network mounts count in steps of 10 ms to 2 s, and keep no true change time.
_COARSE_NS = 10**7
_TICK_NS = 2 * 10**7  # The clock of any other file system advances at least twice in this time.


def file_stamp(path: str) -> str:
    """Stamp a file, or what a link leads to. Take the stamp before reading the file.

    No program can set the change time, so it shows an edit that keeps the size and the mtime.
    Where it cannot be relied on, the stamp is a hash of the content.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limits.AUDIO_BYTES:
            return f"unusable {status.st_mode} {status.st_size}"
        changed = status.st_ctime_ns
        age = time.time_ns() - changed
        if _HAS_CHANGE_TIME and changed % _COARSE_NS and age >= 0:
            if age < _TICK_NS:
                # A second edit within the same tick would leave the stamp as it is. After this
                # wait, such an edit has been made already, and the caller reads its result.
                time.sleep((_TICK_NS - age) / 1e9)
            return f"{status.st_size} {status.st_mtime_ns} {changed} {status.st_ino}"
        with open(path, "rb") as file:
            return BY_CONTENT + hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        return _failure(error)


def folder_stamp(path: str) -> str:
    """Stamp a folder by the names and kinds of what it holds. Not every system keeps its mtime."""
    try:
        with os.scandir(path) as entries:
            names = sorted(map(_described, entries))
    except (OSError, ValueError) as error:
        return _failure(error)
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()


def kind_stamp(path: str) -> str:
    """Stamp only whether a path is a file, a folder or neither."""
    try:
        return str(stat.S_IFMT(os.stat(path).st_mode))
    except (OSError, ValueError) as error:
        return _failure(error)


def _described(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return f"{entry.name}/{kind_stamp(entry.path)}/{os.readlink(entry.path)}"
    return f"{entry.name}/" if entry.is_dir() else entry.name


def _failure(error: Exception) -> str:
    return type(error).__name__
