"""The cache's index never serves what is stale, and opens only what has changed."""

import hashlib
import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ampkit.data import index, stamps
from ampkit.data.cache import file_digest, load_array_entry, store_array_entry
from ampkit.data.files import files_under
from ampkit.errors import BadFile, Problem
from tests.data.opened import opened

needs_change_time = pytest.mark.skipif(os.name == "nt", reason="Windows has every file hashed")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "corpus" / "inner").mkdir(parents=True)
    for name in ("a", "b", "inner/c"):
        (tmp_path / "corpus" / name).write_text(name[-1] * 4)
    return tmp_path / "corpus"


def digests(root, key="", cache=None):
    def compute():
        return {path.name: file_digest(path) for path in files_under(root)}

    return index.remembered(cache or root.with_name("cache"), root, key, compute)


def true_digests(root):
    return {x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in files_under(root)}


def index_files(root):
    return sorted(root.with_name("cache").glob("index-*/*"))


def overwrite(path):
    """Change a file as `cp -p` does, keeping its inode, its size and its mtime."""
    before = path.stat()
    path.write_bytes(path.read_bytes().swapcase())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_in(path):
    """Change a file as `rsync -t` does, by renaming another over it."""
    other = Path(shutil.copy2(path, path.with_name(".new")))
    overwrite(other)
    other.replace(path)


def with_change_times(monkeypatch, change_time):
    def stat(path):
        real = os.stat(path)  # noqa: PTH116
        kept = {name: getattr(real, name) for name in ("st_mode", "st_size", "st_ino")}
        return SimpleNamespace(**kept, st_mtime_ns=0, st_ctime_ns=change_time(real.st_ctime_ns))

    monkeypatch.setattr(stamps, "os", SimpleNamespace(**vars(os) | {"stat": stat}))


@needs_change_time
@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda root: None, set()),
        (lambda root: overwrite(root / "a"), {"a"}),
        (lambda root: swap_in(root / "inner" / "c"), {"c"}),
        (lambda root: (root / "inner" / "d").write_text("d"), {"d"}),
        (lambda root: (root / "b").unlink(), set()),
        (lambda root: (root / "inner" / ".ampkit-lock").touch(), set()),
    ],
)
def test_only_what_has_changed_is_opened(root, change, read):
    digests(root)
    change(root)
    with opened(root) as names:
        found = digests(root)
        assert digests(root, "other settings") == found
    assert (found, names) == (true_digests(root), read)


@pytest.mark.parametrize("step", [10**7, 2 * 10**9])
def test_coarse_times_hide_no_edit(root, monkeypatch, step):
    with_change_times(monkeypatch, lambda _: 1000 * step)
    digests(root)
    overwrite(root / "a")
    assert digests(root) == true_digests(root)


@needs_change_time
def test_an_edit_in_the_tick_in_which_a_file_was_stamped_is_seen(root, monkeypatch):
    clock = SimpleNamespace(now=10**18 + 1)

    def sleep(seconds):
        clock.now += round(seconds * 1e9)
        overwrite(root / "a")  # The latest moment at which an edit keeps the change time.

    with_change_times(monkeypatch, lambda _: 10**18 + 1)
    monkeypatch.setattr(stamps, "time", SimpleNamespace(time_ns=lambda: clock.now, sleep=sleep))
    digests(root)
    assert clock.now > 10**18 + 10**7
    assert digests(root) == true_digests(root)


@pytest.mark.parametrize("system", ["Windows", "a server whose clock is ahead"])
def test_a_change_time_that_proves_nothing_hides_no_edit(root, monkeypatch, system):
    monkeypatch.setattr(stamps, "_HAS_CHANGE_TIME", system != "Windows")
    fixed = 1 if system == "Windows" else time.time_ns() + 10**12
    with_change_times(monkeypatch, lambda _: fixed)
    digests(root)
    overwrite(root / "a")
    assert digests(root) == true_digests(root)


@needs_change_time
def test_links_are_followed(root, tmp_path):
    for name in "xy":
        (tmp_path / name).mkdir()
        (tmp_path / name / "take").write_text(name)
    (root / "file").symlink_to(tmp_path / "x" / "take")
    (root / "folder").symlink_to(tmp_path / "x")
    seen = [digests(root)]
    overwrite(tmp_path / "x" / "take")
    seen.append(digests(root))
    for link, target in (("file", "y/take"), ("folder", "y")):
        (root / link).unlink()
        (root / link).symlink_to(tmp_path / target)
        seen.append(digests(root))
    assert seen[-1] == true_digests(root)
    assert len(set(map(str, seen))) == 4


@needs_change_time
@pytest.mark.parametrize("spoil", [lambda x: x[:-9], lambda x: x.replace(b'"a"', b'"z"'), bytes])
def test_a_damaged_index_is_made_again(root, spoil):
    digests(root)
    for path in index_files(root):
        path.write_bytes(b"" if spoil is bytes else spoil(path.read_bytes()))
    assert digests(root) == true_digests(root)
    with opened(root) as names:
        digests(root)
    assert not names


def test_what_other_code_indexed_is_not_used(root, monkeypatch):
    assert index.remembered(root, "", "", lambda: "old") == "old"
    assert index.remembered(root, "", "", lambda: "new") == "old"
    monkeypatch.setattr(index, "_code_digest", lambda: b"another release")
    assert index.remembered(root, "", "", lambda: "new") == "new"


@pytest.mark.parametrize("spoil", [overwrite, lambda x: os.truncate(x, 130), Path.unlink])
def test_a_damaged_array_is_noticed(tmp_path, spoil):
    entry = tmp_path / "kind" / "entry.json"
    store_array_entry(entry, np.arange(99), {"frames": 99})

    def load():
        return index.remembered(tmp_path, "", "", lambda: [load_array_entry(entry)])[0]

    assert load()["frames"] == 99
    spoil(entry.with_suffix(".npy"))
    assert load() is None


def test_a_cache_that_cannot_be_written_only_warns(root, caplog):
    root.with_name("cache").write_text("A file is in the way, which stops root too.")
    assert digests(root) == true_digests(root)
    assert "cannot be written, so each start reads the corpus again" in caplog.text


def test_several_readers_share_one_index(root):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda key: digests(root, key % 2), range(12)))
    assert found == [true_digests(root)] * 12


@needs_change_time
def test_the_index_keeps_only_what_is_in_use(root, monkeypatch):
    monkeypatch.setattr(index, "_MOST_FILES", 4)
    digests(root)
    (root / "a").rename(root / "renamed")
    for key in range(9):
        digests(root, key)
    facts, *results = index_files(root)
    assert len(results) == 3
    assert f'{root / "a"}"' not in facts.read_text()
    assert f'{root / "renamed"}"' in facts.read_text()


@pytest.mark.parametrize(("cause", "tries"), [("is empty", 1), ("cannot be read (I/O error)", 2)])
def test_a_flaw_is_remembered_unless_it_may_pass(root, cause, tries):
    tried = []

    def fail():
        tried.append(1)
        raise BadFile(root / "a", cause, "Mend it")

    def compute():
        with pytest.raises(BadFile) as caught:
            index.fact(root / "a", "header", fail)
        return index.store_problem(caught.value.problem)

    for _ in range(2):
        stored = index.remembered(root.with_name("cache"), root, "", compute)
        assert index.load_problem(stored) == Problem(root / "a", cause, "Mend it")
    assert len(tried) == tries


def test_a_reused_result_repeats_its_warnings(tmp_path, caplog):
    def compute():
        logging.getLogger("ampkit.reader").warning("Read as %s, 100%%.", "cp1252")
        return time.perf_counter()

    first, second = (index.remembered(tmp_path, "", "", compute) for _ in range(2))
    assert (first, caplog.messages) == (second, ["Read as cp1252, 100%."] * 2)
