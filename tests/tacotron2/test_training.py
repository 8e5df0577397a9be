import json
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ampkit.cli import evaluate
from ampkit.engine.checkpoint import load_checkpoint
from ampkit.engine.registry import typed
from ampkit.engine.validation import evaluate as score
from ampkit.guard.runner import StepRunner
from ampkit.inference import open_run
from ampkit.recipes.tacotron2.model import Tacotron2
from ampkit.report.tensorboard import SOUND
from ampkit.speech.corpus.demo import write_sentence
from ampkit.speech.dataset import balancing_repeats
from tests.helpers import (
    PRECISIONS,
    SENTENCES,
    assert_same,
    events,
    last_checkpoint,
    logged,
    summary,
    write_speech,
)

SCHEDULE = ["model.r=6,4", "model.r_every=3", "train.log_every=1"]


def test_speakers_are_balanced_by_their_length_and_a_stored_run_keeps_its_order():
    def repeats(most, **lengths):
        clips = [
            SimpleNamespace(frames=frames, utterance=SimpleNamespace(speaker=speaker))
            for speaker, each in lengths.items()
            for frames in each
        ]
        return balancing_repeats(clips, most)

    assert repeats(4, a=[10, 90]) == [1, 1]
    assert repeats(4, a=[100], b=[51], c=[20, 30], d=[1]) == [1, 1, 2, 2, 4]
    stored = load_checkpoint(Path(__file__).parents[1] / "stored" / "tacotron2-1.pt")["config"]
    assert repeats(typed(stored).data.speaker_repeats, a=[100], b=[1]) == [1, 1]


def test_a_run_logs_every_term_picture_and_sound(train_speech, tmp_path):
    (tmp_path / "test.txt").write_text("A sun, no?\n")
    status, output = train_speech("model.prosody_size=2", "data.sentences=test.txt")
    tags = events(tmp_path / "run" / "tensorboard").Tags()
    terms = [
        f"{part}_{kind}" for part in ("decoder", "postnet") for kind in ("mel", "diff", "ssim")
    ]
    terms += [
        "stop",
        "coarse_mel",
        "ddc_attention",
        "guided_attention",
        "prosody_kl",
        "align_error",
    ]
    assert (status, "failed" in output, output.count("read as ljspeech")) == (0, False, 1)
    assert {f"{side}/{x}" for side in ("train", "valid") for x in terms} < set(tags["scalars"])
    assert {"train/grad_norm_stop", "guard/overflows_stop", "valid/stop_rate"} < set(
        tags["scalars"]
    )
    pictures = {f"{SOUND}/{x}" for x in ("alignment", "alignment_free", "mel", "stop")}
    assert set(tags["images"]) == pictures
    assert set(tags["audio"]) == {f"{SOUND}/{x}" for x in ("recording", "predicted", "sentence_1")}


@pytest.mark.usefixtures("no_previews")
class TestRuns:
    @pytest.mark.parametrize("precision", PRECISIONS)
    def test_a_resumed_run_has_the_same_bits_and_switches_r_on_time(
        self, train_speech, tmp_path, precision
    ):
        usual = [
            *SCHEDULE,
            f"precision={precision}",
            "model.prosody_size=2",
            "guard.growth_interval=2",
        ]
        train_speech(*usual, "run=whole", "train.max_steps=6")
        for steps in (3, 6):
            train_speech(*usual, "run=parts", f"train.max_steps={steps}")
        whole, parts = (last_checkpoint(tmp_path / name) for name in ("whole", "parts"))
        for key in ("model", "ema", "optimizers", "guard"):
            assert_same(whole[key], parts[key])
        assert whole["optimizers"].keys() == {"main", "stop"}
        assert {
            x["step"].item() for o in whole["optimizers"].values() for x in o["state"].values()
        } == {6}
        assert list(logged(tmp_path / "parts", "train/r").values()) == [6, 6, 6, 4, 4, 4]
        assert logged(tmp_path / "parts", "train/loss") == logged(tmp_path / "whole", "train/loss")

    def test_weights_are_scored_and_used_at_the_r_that_they_were_trained_at(self, train_speech):
        train_speech(*SCHEDULE, "train.max_steps=3")
        recipe = open_run({"run": "run", "device": "cpu"})
        assert recipe.tacotron.r == 6
        assert score(recipe, "valid") == summary(Path("run"))["valid"] | {"clips": 1}

    def test_a_new_run_and_a_fine_tuning_run_each_read_their_corpus_once(self, train_speech):
        for arguments in ([], ["init_from=run", "run=child"]):
            status, output = train_speech(*arguments)
            assert (status, output.count("read as ljspeech")) == (0, 1)
        recipe = open_run({"run": "run", "device": "cpu"})
        assert type(recipe).prepare(recipe.config) == recipe.prepared

    def test_eval_follows_a_corpus_that_a_resume_has_found_again(self, train_speech, call, speech):
        train_speech(f"data.root={speech}")
        train_speech(f"data.root={speech.rename(speech.with_name('moved'))}")
        status, output = call(evaluate, "run=run")
        assert (status, '"clips": 1' in output) == (0, True)

    def test_a_clip_whose_spelled_word_has_a_new_letter_is_excluded(self, train_speech, speech):
        usual = [f"data.root={speech}", "features.phonemes=true"]
        train_speech(*usual)
        write_speech(speech, SENTENCES | {"f": "the rose sun."})
        status, output = train_speech(*usual, "train.max_steps=6")
        assert (status, "Excluded f" in output) == (0, True)

    def test_a_small_speaker_is_drawn_more_often_and_a_resume_is_exact(
        self, train_speech, tmp_path
    ):
        texts = ("The sun.", "She ran.", "Not one.", "No rose.", "Ran, no?", "One sun.", "Us, no.")
        write_speech(tmp_path / "both" / "anna", dict(zip("abcdefg", texts, strict=True)))
        write_speech(tmp_path / "both" / "ben", {"h": "The sun."}, pitch=100)
        usual = ["data.root=both", "data.valid=anna/a", "data.batch_size=1"]
        output = train_speech(*usual, "run=whole", "train.max_epochs=1", "train.max_steps=20")[1]
        assert "ben (4 times)" in output
        assert summary(tmp_path / "whole")["steps_attempted"] == 6 + 4
        for steps in (8, 10):
            train_speech(*usual, f"train.max_steps={steps}", "scheduler.steps=10")
        assert_same(*(last_checkpoint(tmp_path / name)["model"] for name in ("whole", "run")))

    def test_the_voice_and_its_stop_network_learn(self, train_speech, tmp_path):
        train_speech("train.max_steps=50", "optimizer.lr=0.02", "scheduler.warmup=0")
        for tag in ("train/postnet_mel", "train/stop", "train/guided_attention"):
            first, *_, last = logged(tmp_path / "run", tag).values()
            assert last < 0.8 * first

    @pytest.mark.slow
    def test_the_run_names_and_counts_a_stop_network_that_overflows(self, train_speech, tmp_path):
        _, output = train_speech("precision=fp16", "loss.stop=1e8", "train.max_steps=18")
        result = summary(tmp_path / "run")
        assert (result["overflows"]["stop"], result["steps_applied"]) == (18, 18)
        assert "rescued in fp32: the gradient norm of objective stop" in output

    def test_the_largest_batch_is_tried_in_both_precisions_at_the_last_r_and_leaves_no_trace(
        self, train_speech, tmp_path, monkeypatch
    ):
        texts = dict.fromkeys("abcdef", "A sun.") | {"long": "A sun, a sun, a sun."}
        root = write_speech(tmp_path / "uneven", texts)
        for pitch, name in enumerate("bcdef", start=200):  # Or they would be copies of one clip.
            write_sentence(root / "wavs" / f"{name}.wav", "A sun.", pitch=pitch)
        usual = [*SCHEDULE, f"data.root={root}", "data.valid=a", "precision=bf16"]
        usual += ["train.max_steps=4", "data.batch_frames=240"]
        train_speech(*usual, "run=without")
        seen, forward = [], Tacotron2.forward

        def watch(model, batch, mel):
            seen.append((torch.is_autocast_enabled("cpu"), model.r, *mel.shape[:2]))
            return forward(model, batch, mel)

        monkeypatch.setattr(Tacotron2, "forward", watch)
        train_speech(*usual, "train.rehearse=true")
        tried, trained = seen[:-6], seen[-6:-2]  # Validation takes two passes.
        assert [row[:2] for row in tried] == [(True, 4), (False, 4)] * 2
        for cost in (lambda row: row[3], lambda row: row[2] * row[3]):
            assert max(map(cost, tried)) >= max(map(cost, trained))
        assert_same(*(last_checkpoint(tmp_path / name)["model"] for name in ("run", "without")))

    def test_a_retry_that_would_not_fit_stops_the_run_at_once(
        self, train_speech, tmp_path, monkeypatch
    ):
        probe = StepRunner.probe

        def small_memory(runner, precision, *rest, **options):
            if precision.name == "fp32":
                raise torch.OutOfMemoryError
            return probe(runner, precision, *rest, **options)

        monkeypatch.setattr(StepRunner, "probe", small_memory)
        status, output = train_speech(
            "precision=bf16", "train.rehearse=true", "data.batch_frames=400"
        )
        assert (status, "data.batch_frames=200 train.accumulate=2" in output) == (2, True)
        assert not (tmp_path / "run").exists()

    def test_the_vocabulary_comes_from_the_data_and_is_stored(self, train_speech, tmp_path):
        texts = {"a": "Gözəl 3 gün", "b": unicodedata.normalize("NFD", "GÜN İŞIĞI"), "c": "Işıq ж"}
        root = write_speech(tmp_path / "azeri", texts)
        _, output = train_speech(f"data.root={root}", "data.valid=c")
        symbols = last_checkpoint(tmp_path / "run")["prepared"]["symbols"]
        assert set(symbols) == {*"gözəl 3ünişığqж", "<end>"}
        assert "metadata.csv:3: has `q`, `ж` (U+0436), which no training clip has" in output

    def test_a_clip_added_with_an_unknown_symbol_is_named_and_the_rest_trains(
        self, train_speech, speech, tmp_path
    ):
        train_speech(f"data.root={speech}")
        write_speech(speech, SENTENCES | {"f": "A zoo.", "g": "A son."})
        status, output = train_speech(f"data.root={speech}", "train.max_steps=2")
        result = summary(tmp_path / "run")
        assert (status, result["clips_train"] + result["clips_valid"]) == (0, 6)
        assert f"Excluded f: {speech / 'metadata.csv'}:6: has `z`" in output

    def test_eval_repeats_the_validation_and_scores_another_corpus(
        self, train_speech, call, tmp_path
    ):
        train_speech("data.valid=[a,b]")
        call(evaluate, "run=run", "out=own.json", "device=cpu")
        own = json.loads((tmp_path / "own.json").read_text())
        assert own == summary(tmp_path / "run")["valid"] | {"clips": 2}
        assert {"mel_l1", "align_error", "mcd_dtw_db", "stop_rate"} < own.keys()
        other = write_speech(tmp_path / "ben", {"x": "Sun.", "y": "Rose?", "z": "No."}, pitch=100)
        call(evaluate, "run=run", f"data.root={other}", "out=other.json")
        assert json.loads((tmp_path / "other.json").read_text())["clips"] == 3

    @pytest.mark.parametrize(
        ("argument", "message"),
        [
            ("model.r=4,6", "falling list"),
            ("features.mel=hifi-gan", "Did you mean hifigan?"),
            ("data.format=kaldy", "Did you mean kaldi?"),
            ("model.attention_kernel=4", "an odd number"),
            ("data.batch_frames=32", "counts mel frames"),
            ("data.sentences=nowhere.txt", "cannot be read"),
            ("model.blocks=2", "model.blocks is not a setting"),
            ("init_from=nowhere", "holds no checkpoints"),
        ],
    )
    def test_a_mistake_is_explained_and_leaves_nothing(
        self, train_speech, tmp_path, argument, message
    ):
        status, output = train_speech(argument)
        assert (status, message in output, list(tmp_path.iterdir())) == (2, True, [])

    def test_the_demo_corpus_trains_and_has_every_letter(self, train_speech, tmp_path):
        assert train_speech("data.root=null")[0] == 0
        prepared = last_checkpoint(tmp_path / "run")["prepared"]
        assert set(prepared["symbols"]) > set("abcdefghijklmnopqrstuvwxyz .,?!'")
        assert prepared["text_rules"]["english"]

    def test_ljspeech_trains_as_it_is(self, train_speech, shared, tmp_path):
        train_speech(f"data.root={shared / 'corpora' / 'ljspeech'}", "features.phonemes=true")
        result = summary(tmp_path / "run")
        assert (result["clips_train"] + result["clips_valid"], result["steps_applied"]) == (24, 1)
        assert "@AH0" in last_checkpoint(tmp_path / "run")["prepared"]["symbols"]
