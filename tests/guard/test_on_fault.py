"""The seams that the trainer uses, and that any loop may: `on_fault`, `probe` and `number`."""

from dataclasses import replace

import pytest

from ampkit import Failure
from tests.guard.rig import Rig
from tests.helpers import assert_same


def test_on_fault_gets_the_diagnosis_as_data_and_its_text_is_what_is_logged(caplog):
    seen = []
    rig = Rig("fp16", on_fault=seen.append)
    rig.guard.step(rig.loss)
    result = rig.guard.step(rig.forward_overflow, ids=["a", "b"], number=41)
    (diagnosis,) = seen
    assert (diagnosis.applied, diagnosis.failure, diagnosis.fix) == (
        True,
        Failure.FORWARD,
        "islands",
    )
    assert (diagnosis.precision, diagnosis.loss_scale) == ("fp16", rig.guard.scale)
    assert (diagnosis.cause.module, diagnosis.cause.islands[0]) == ("0", "0")
    assert diagnosis.headline.startswith("Step 41 (a, b) was rescued in fp32")
    assert (str(diagnosis) in caplog.text, result.diagnosis) == (True, diagnosis.report())


def test_on_fault_is_told_of_faults_that_are_not_traced_but_not_of_routine_overflows():
    seen = []
    rig = Rig("fp16", on_fault=seen.append)
    assert rig.guard.step(rig.backward_overflow).retried
    for _ in range(5):
        rig.guard.step(rig.nan_input)
    assert [(x.precision, bool(x.cause)) for x in seen] == [("fp32", n < 3) for n in range(5)]


def test_on_fault_may_probe_and_reword_and_the_step_is_the_same(caplog):
    def on_fault(diagnosis):
        assert rig.guard.probe(rig.forward_overflow, precision="fp16").failure is Failure.FORWARD
        assert rig.guard.probe(rig.forward_overflow).finite
        return replace(diagnosis, remedy="ask the author")

    plain = Rig("fp16")
    plain.guard.step(plain.forward_overflow)
    rig = Rig("fp16", on_fault=on_fault)
    rig.guard.step(rig.forward_overflow)
    assert "Remedy:   ask the author" in caplog.text
    assert_same(rig.state(), plain.state())


def test_an_exception_in_on_fault_undoes_the_step():
    rig = Rig("fp16", on_fault=lambda diagnosis: 1 / 0)
    before = rig.state()
    with pytest.raises(ZeroDivisionError):
        rig.guard.step(rig.forward_overflow)
    assert_same(rig.state(), before)
