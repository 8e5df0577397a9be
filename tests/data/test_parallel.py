import functools
import multiprocessing
import os
import sys
import time

import pytest

from ampkit.data.cache import run_jobs
from ampkit.errors import UsageError


def test_jobs_run_in_spawned_processes():
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(4321)  # A forked worker would inherit this.
    try:
        results = dict(run_jobs({"limit": sys.getrecursionlimit, "pid": os.getpid}, workers=2))
    finally:
        sys.setrecursionlimit(usual)
    assert results["limit"] != 4321
    assert results["pid"] != os.getpid()


def test_a_worker_that_dies_is_explained():
    jobs = {name: functools.partial(os._exit, 1) for name in ("song1", "song2")}
    with pytest.raises(UsageError, match=r"died while preparing song1.*prepare_workers=1"):
        list(run_jobs(jobs, workers=2))


def test_stopping_early_leaves_no_worker_behind():
    before = set(multiprocessing.active_children())
    results = run_jobs({"slow": functools.partial(time.sleep, 3600), "quick": os.getpid}, workers=2)
    assert next(results)[0] == "quick"
    results.close()
    assert set(multiprocessing.active_children()) <= before
