"""A cross-section of scripts/checks/fault_table.py, whose whole table takes minutes."""

import pytest
from fault_table import FAULTS, try_fault

from tests.helpers import SENTENCES, write_speech


@pytest.mark.parametrize(
    ("number", "precision"),
    [(1, "fp16"), (5, "bf16"), (7, "fp32")],
)
@pytest.mark.slow
def test_a_fault_has_its_right_outcome_and_its_remedy_works(tmp_path, cache, number, precision):
    root = write_speech(tmp_path / "corpus", dict.fromkeys([*SENTENCES, "demo03"], "No"))
    extra = [f"data.root={root}", f"data.cache={cache}", "data.valid=a"]
    row = try_fault("tacotron2", precision, FAULTS[number], extra)
    assert (row.outcome, row.blamed, row.unharmed, row.cured) == (row.right, True, True, True)
