import math
import signal
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest

from ampkit import Loss, TrainingDiverged
from ampkit.config.sections import SchedulerConfig
from ampkit.engine import trainer
from ampkit.engine.checkpoint import load_checkpoint
from ampkit.engine.recipe import restore
from ampkit.engine.run_dir import RunDir
from ampkit.engine.schedules import rate_factor
from ampkit.engine.validation import evaluate
from ampkit.errors import UsageError
from tests.engine.toy import Toy, configure, run, training_state
from tests.helpers import PRECISIONS, ROOT, assert_same, events, last_checkpoint, logged, summary


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", ["adamw", "radam", "sgd"])
def test_six_steps_equal_three_and_three(tmp_path, precision, optimizer):
    drawn = []

    class Watched(Toy):
        def loss(self, batch):
            drawn.extend(batch["id"] * self.training)
            return super().loss(batch)

    options = [f"precision={precision}", f"optimizer={optimizer}", "guard.growth_interval=2"]
    options += ["train.accumulate=2", "train.log_every=1"]
    run(tmp_path / "whole", "train.max_steps=6", *options, kind=Watched)
    order, drawn[:] = drawn[:], []
    for steps in (3, 6):
        run(tmp_path / "halves", f"train.max_steps={steps}", *options, kind=Watched)
    assert drawn == order
    assert_same(training_state(tmp_path / "whole"), training_state(tmp_path / "halves"))
    for tag in ("train/learning_rate", "guard/loss_scale", "train/loss"):
        assert logged(tmp_path / "whole", tag) == logged(tmp_path / "halves", tag)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_run_that_turns_non_finite_stops_with_a_good_checkpoint(tmp_path, precision):
    class Doomed(Toy):
        def tamper(self, x):
            return x * math.nan if self.applied >= 19 else x

    with pytest.raises(TrainingDiverged, match=r"(?s)25 steps in a row.*clip.*ampkit-train run="):
        run(tmp_path, f"precision={precision}", "train.checkpoint_every=5", kind=Doomed)
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps_attempted"]) == ("diverged", 44)
    checkpoint = last_checkpoint(tmp_path)
    assert checkpoint["steps_attempted"] == 19
    assert all(tensor.isfinite().all() for tensor in checkpoint["model"].values())

    time.sleep(1)  # Event files are read in the order of their names, which hold the second.
    assert run(tmp_path, "train.max_steps=30")["steps_skipped"] == 0
    assert list(logged(tmp_path, "guard/steps_skipped").items()) == [(10, 0), (20, 0), (30, 0)]
    assert [e.step for e in events(tmp_path / "tensorboard").Scalars("train/loss")] == [10, 20, 30]


def test_a_limit_that_falls_amid_divergence_keeps_the_good_checkpoint(tmp_path):
    run(tmp_path, "train.max_steps=3")
    with pytest.raises(TrainingDiverged, match="these weights are not saved"):
        run(tmp_path, "train.max_steps=8", "optimizer.lr=1e30")
    assert run(tmp_path, "train.max_steps=8")["steps_skipped"] == 0


def test_best_is_scored_afresh_on_a_resume(tmp_path):
    class Dearer(Toy):
        def loss(self, batch):
            loss = super().loss(batch)
            return Loss({"error": 100 * loss.terms["error"]}, loss.frames)

    run(tmp_path, "train.max_steps=2", "train.checkpoint_every=1")
    early = RunDir(tmp_path).last.read_bytes()
    assert run(tmp_path, "train.max_steps=40", kind=Dearer)["best"]["step"] == 40
    RunDir(tmp_path).last.write_bytes(early)
    assert run(tmp_path, "train.max_steps=4", "train.keep=1")["best"]["step"] == 40
    assert [path.stem for path in tmp_path.rglob("step-*")] == ["step-00000004"]


def test_validation_is_finite_after_a_forward_overflow(tmp_path):
    class Loud(Toy):
        def tamper(self, x):
            return x * 1e6 if self.applied == 2 else x

    result = run(tmp_path, "precision=fp16", "train.max_steps=5", "guard.retry=false", kind=Loud)
    assert result["steps_skipped"] >= 1
    assert math.isfinite(result["valid"]["loss"])


def test_skipped_steps_move_the_data_on_but_not_the_schedule_or_the_average(tmp_path):
    class Flaky(Toy):
        def tamper(self, x):
            return x * math.nan if self.applied == 3 else x

    run(tmp_path / "clean", "train.max_steps=3")
    run(tmp_path / "flaky", "train.max_steps=6", "train.log_every=1", kind=Flaky)
    clean, flaky = (training_state(tmp_path / name) for name in ("clean", "flaky"))
    assert_same(clean[1:4], flaky[1:4])
    assert flaky[0]["position"] > clean[0]["position"]


def test_ctrl_c_saves_and_the_run_goes_on_exactly(tmp_path):
    class Interrupted(Toy):
        def tamper(self, x):
            if self.applied == 3:
                signal.raise_signal(signal.SIGINT)
            return x

    handler = signal.getsignal(signal.SIGINT)
    result = run(tmp_path / "cut", "train.max_steps=8", kind=Interrupted)
    assert (result["status"], last_checkpoint(tmp_path / "cut")["steps_attempted"]) == (
        "interrupted",
        4,
    )
    assert signal.getsignal(signal.SIGINT) is handler
    for name in ("cut", "whole"):
        run(tmp_path / name, "train.max_steps=8")
    assert_same(training_state(tmp_path / "cut"), training_state(tmp_path / "whole"))


@pytest.fixture
def minute_steps(monkeypatch):
    """A recipe each of whose steps takes a minute by the trainer's clock."""

    class Clock:
        now = 0.0
        monotonic = perf_counter = classmethod(lambda cls: cls.now)

    class Slow(Toy):
        def tamper(self, x):
            Clock.now += 60
            return x

    monkeypatch.setattr(trainer, "time", Clock)
    return Slow


def test_minutes_are_summed_over_resumes(tmp_path, minute_steps):
    steps = [run(tmp_path, f"train.max_minutes={n}", kind=minute_steps) for n in (3, 3, 5)]
    assert [result["steps_attempted"] for result in steps] == [3, 3, 5]


def test_a_checkpoint_is_written_every_five_minutes_and_old_ones_go(tmp_path, minute_steps):
    run(tmp_path, "train.max_steps=17", "train.keep=3", kind=minute_steps)
    names = sorted(path.stem for path in (tmp_path / "checkpoints").iterdir())
    assert names == ["best", "last", "step-00000010", "step-00000015", "step-00000017"]


def test_best_follows_the_monitored_metric_and_holds_the_weights_that_scored_it(tmp_path):
    class Peaked(Toy):
        metric_names = ("distance",)

        def metrics(self, batches):
            return {"distance": abs(self.applied - 3)}

    options = ["train.monitor=distance", "train.validate_every=2", "train.max_steps=8"]
    assert run(tmp_path, *options, kind=Peaked)["best"]["step"] == 4
    best = load_checkpoint(RunDir(tmp_path).best)
    scores = evaluate(restore(Peaked, configure(), best), "valid")
    assert scores["loss"] == logged(tmp_path, "valid/loss")[4]
    assert (
        scores["loss"]
        != evaluate(restore(Peaked, configure(), best | {"ema": None}), "valid")["loss"]
    )


def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    run(tmp_path, "train.max_steps=2")
    before = training_state(tmp_path)

    class FillsTheDisk(Toy):
        def tamper(self, x):
            monkeypatch.setattr("os.fsync", full)
            return x

    def full(_):
        raise OSError(28, "No space left on device")

    with pytest.raises(UsageError, match=r"last\.pt: cannot be written \(No space"):
        run(tmp_path, "train.max_steps=4", kind=FillsTheDisk)
    assert_same(training_state(tmp_path), before)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_preview_that_raises_does_not_end_the_run(tmp_path, caplog):
    class Clumsy(Toy):
        def preview(self, *_):
            raise RuntimeError("no font")

    assert run(tmp_path, "train.max_steps=2", kind=Clumsy)["status"] == "finished"
    assert "no font" in caplog.text


def test_a_second_process_is_kept_out(tmp_path):
    with RunDir(tmp_path).locked(), pytest.raises(UsageError, match="another process"):
        run(tmp_path)


@pytest.mark.parametrize(
    ("name", "midway"), [("cosine", 0.505), ("linear", 0.505), ("exponential", 0.1)]
)
def test_schedules(name, midway):
    config = SchedulerConfig(name, warmup=4, steps=104, final_ratio=0.01)
    factors = [rate_factor(config, step) for step in (0, 3, 54, 104, 999)]
    assert factors == pytest.approx([0.25, 1, midway, 0.01, 0.01])


def test_the_summary_gives_the_shares_of_padding_and_of_time_in_steps(tmp_path, monkeypatch):
    now, sizes = [0.0], []

    class Timed(Toy):
        @staticmethod
        def collate(items):
            now[0] += 1
            return Toy.collate(items)

        def loss(self, batch):
            if self.training:
                now[0] += 7
                sizes.append((int(batch["x_lengths"].sum()), batch["x"][..., 0].numel()))
            return super().loss(batch)

        def metrics(self, batches):  # In the one validation, which is after the last step.
            now[0] += 18
            return super().metrics(batches)

    clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0])
    monkeypatch.setattr(trainer, "time", clock)
    result = run(tmp_path, "train.max_steps=9", kind=Timed)
    real, computed = map(sum, zip(*sizes, strict=True))
    assert result["padding_share"] == pytest.approx(1 - real / computed)
    assert (result["step_share"], result["padding_share"] > 0) == (9 * 7 / now[0], True)


def test_few_files_lie_between_the_loop_and_a_recipes_loss(tmp_path):
    files = set()

    class Looking(Toy):
        def tamper(self, x):
            stack = [Path(frame.filename) for frame in traceback.extract_stack()]
            ours = [path.name for path in stack if path.is_relative_to(ROOT / "ampkit")]
            files.update(ours[ours.index("trainer.py") :])
            return x

    run(tmp_path, "train.max_steps=1", "precision=bf16", kind=Looking)
    assert files == {"trainer.py", "step.py", "runner.py", "turns.py"}
