"""How many operations the benchmark's steps may launch. scripts/benchmarks/operations.py counts."""

import sys

import pytest
from workloads import WORKLOADS

if "tests.cuda.simulator" not in sys.modules:
    pytest.skip("needs the simulated CUDA device", allow_module_level=True)

from operations import CUDA, count_frames, count_step, ours

PRECISIONS = ["fp32", "bf16", "fp16"]
SINGING = WORKLOADS["mdn_svs"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_singing_step_has_at_most_350_operations_and_one_sync(precision):
    count = count_step(ours(SINGING, precision)(SINGING.batch((2, 100), CUDA)))
    assert count.syncs == 1
    assert 50 < count.fixed.total() <= 350, count.fixed


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tacotron_step_has_at_most_40_operations_a_frame_and_one_sync(precision):
    workload = WORKLOADS["tacotron2"]
    narrow = [f"model.{part}_width=8" for part in ("encoder", "decoder", "postnet")]
    count = count_frames(workload, ours(workload, precision, *narrow))
    assert count.syncs == 1
    assert 10 < count.a_frame <= 40, count.per_frame
