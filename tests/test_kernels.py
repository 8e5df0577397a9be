"""What the recipes' numba kernels share."""

import errno
import math
import threading

import numba
import numpy as np
import pytest
import torch

from ampkit.errors import UsageError
from ampkit.recipes import kernels
from ampkit.recipes.kernels import exp, from_bf16, in_parallel, log, to_bf16
from tests.helpers import torch_threads


@numba.njit
def _all_of(x, exps, logs, rounded):
    for i in range(len(x)):
        exps[i], logs[i], rounded[i] = exp(x[i]), log(x[i]), from_bf16(to_bf16(x[i]))


def functions_of(values):
    x = torch.as_tensor(values, dtype=torch.float32)
    results = torch.empty(3, len(x))
    _all_of(x.numpy(), *results.numpy())
    return x, *results


@pytest.fixture
def three_threads():
    with torch_threads(3):
        yield


def test_exp_is_accurate_and_keeps_what_is_not_finite():
    x, result, _, _ = functions_of(torch.linspace(-87, 88.3, 100_001))
    assert (result / x.double().exp() - 1).abs().max() < 3e-7
    _, result, _, _ = functions_of([math.nan, math.inf, 89, 1e30, -math.inf, -1e30, -88, 0])
    expected = torch.tensor([math.nan, math.inf, math.inf, math.inf, 0, 0, 0, 1])
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_log_is_accurate_and_does_not_hide_nan_or_inf():
    x, _, result, _ = functions_of(torch.logspace(-37, 38, 100_001))
    torch.testing.assert_close(result.double(), x.double().log(), rtol=3e-7, atol=1e-9)
    assert functions_of([math.nan, math.inf])[2].isnan().all()


def test_bf16_is_rounded_as_torch_rounds_it():
    ties = 1 + torch.arange(8) * 2.0**-8
    largest_nan = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    extremes = torch.tensor([math.inf, -math.inf, 3.4e38, 1e-40])
    x, _, _, result = functions_of(torch.cat([torch.randn(999), ties, largest_nan, extremes]))
    torch.testing.assert_close(result, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("least", "threads"), [(1, 3), (40, 2), (200, 1)])
def test_ranges_cover_the_work_once_on_torchs_threads(three_threads, least, threads):
    counts, seen = torch.zeros(100), set()

    def work(start, stop, array):
        array[start:stop] += 1
        seen.add(threading.get_native_id())

    in_parallel(work, 100, least, counts)
    assert (counts.tolist(), len(seen)) == ([1] * 100, threads)


def test_a_task_keeps_to_its_thread_and_outside_autograd(three_threads):
    weight = torch.ones(1, requires_grad=True)

    def task(start, stop):
        inner = in_parallel(lambda *_: threading.get_native_id(), 9, 1)
        return start, inner == [threading.get_native_id()], (2 * weight).requires_grad

    assert in_parallel(task, 9, 1) == [(0, True, False), (3, True, False), (6, True, False)]
    with torch.inference_mode():
        x = torch.zeros(9)
        in_parallel(lambda start, stop: x[start:stop].add_(1), 9, 1)
    assert x.tolist() == [1] * 9


def test_an_error_on_another_thread_is_raised(three_threads):
    def work(start, stop):
        if stop == 9:
            raise MemoryError("on the last thread")

    with pytest.raises(MemoryError, match="on the last thread"):
        in_parallel(work, 9, 1)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Define and call a kernel, as a new process would. Return how often it was compiled."""
    source = tmp_path / "doubling.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def count():
        names = {"__name__": "builtins"}
        exec(compile(source.read_text(), source, "exec"), names)
        double = kernels.kernel(names["double"])
        assert double(np.float32(2)) == 4
        return sum(double.stats.cache_misses.values())

    return count


def test_a_kernel_is_compiled_once_and_again_when_its_helpers_change(tmp_path, compilations):
    assert [compilations(), compilations()] == [1, 0]
    (tmp_path / "helpers.py").write_text("FACTOR = 2")
    kernels._version.cache_clear()
    assert compilations() == 1


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_kernel_whose_file_is_cut_short_is_compiled_again(tmp_path, compilations, suffix, kept):
    compilations()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert [compilations(), compilations()] == [1, 0]


def test_a_kernel_works_on_a_full_disk(compilations, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("numba.core.caching.os.replace", refuse)
        assert compilations() == 1
    assert "No space left on device" in caplog.text
    assert [compilations(), compilations()] == [1, 0]


def test_a_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(UsageError, match="NUMBA_DISABLE_JIT is set"):
        kernels.compile_now(kernels.kernel(lambda start, stop, x: x), "f4")
    with pytest.raises(UsageError, match="NUMBA_DISABLE_JIT is set"):
        in_parallel(lambda *_: None, 1, 1)


def test_a_kernel_works_where_no_cache_can_be_written():
    names = {}
    exec("def double(x):\n    return 2 * x\n", names)  # With no file, numba has no place for it.
    assert kernels.kernel(names["double"])(2) == 4
