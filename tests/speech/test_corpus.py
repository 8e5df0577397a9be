import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from ampkit.analysis import check
from ampkit.data.stats import CorpusReport
from ampkit.errors import UsageError
from ampkit.speech.config import FeatureConfig, SpeechDataConfig
from ampkit.speech.corpus import clips as recordings
from ampkit.speech.corpus.loading import corpus_report, load_corpus
from tests.helpers import SENTENCES
from tests.speech.corpora import listed


def settings(root, exclude=(), trim_db=35.0):
    data = SpeechDataConfig(
        root=str(root),
        cache=str(root.with_name("cache")),
        encoding=None,
        batch_frames=200,
        exclude=exclude,
        valid=[],
        workers=0,
        prepare_workers=1,
        format="auto",
        audio=None,
        max_seconds=20,
        sentences=None,
    )
    return data, FeatureConfig("hifigan", trim_db, True, None, False)


def read(root, exclude=(), trim_db=35.0):
    return load_corpus(*settings(root, exclude, trim_db))


def tone(seconds, rate=16_000):
    return 0.3 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)


def add(root, file, samples, rate=16_000, text="A tone."):
    if samples is not None:
        soundfile.write(root / "wavs" / file, samples, rate)
    with (root / "metadata.csv").open("a") as metadata:
        metadata.write(f"{file.split('.')[0]}|{text}\n")


def test_any_rate_codec_and_channel_count_gives_the_same_frames(speech, caplog):
    caplog.set_level(logging.INFO)
    rates = {"x.wav": 16_000, "y.flac": 22_050, "z.ogg": 44_100, "w.mp3": 48_000}
    for file, rate in rates.items():
        add(speech, file, tone(1, rate), rate)
    add(speech, "v.wav", np.column_stack([0 * tone(1), tone(1)]))
    clips = read(speech).clips
    assert {clips[name].frames for name in "vwxyz"} == {22_050 // 256}
    assert len({clips[name].mel().mean(0).argmax() for name in "vwxyz"}) == 1
    np.testing.assert_allclose(np.exp(clips["v"].mel()), np.exp(clips["x"].mel()), atol=1e-2)
    assert "mixed down to one channel: 1." in caplog.text
    assert "1 from 44100 Hz" in caplog.text


def test_silence_is_trimmed_unless_that_is_turned_off(speech):
    add(speech, "x.wav", np.concatenate([np.zeros(16_000), tone(1), np.zeros(8000)]) + 0.02)
    assert read(speech).clips["x"].frames * 256 / 22_050 == pytest.approx(1.13, abs=0.04)
    assert read(speech, trim_db=None).clips["x"].frames == 215


def test_each_bad_clip_is_named_with_its_line_and_the_rest_is_kept(speech, caplog, monkeypatch):
    add(speech, "long.flac", np.zeros(200 * 8000), 8000)
    add(speech, "missing.wav", None)
    add(speech, "mute.wav", tone(1), text="")
    add(speech, "silent.wav", np.zeros(16_000))
    add(speech, "wordy.wav", tone(1), text="word " * 100)
    add(speech, "broken.wav", None)
    add(speech, "click.wav", tone(0.05), text="a")
    (speech / "wavs" / "broken.wav").write_bytes(b"RIFF, but no more")
    decoded, decode = [], recordings.read_with_levels
    monkeypatch.setattr(
        recordings, "read_with_levels", lambda x, *y: decoded.append(x.stem) or decode(x, *y)
    )
    corpus = read(speech)
    causes = {
        "long": "lasts 200.0 s, which is over data.max_seconds=20",
        "missing": "is missing",
        "mute": "has no text",
        "silent": "is silent",
        "wordy": "has 499 characters for 1.0 s",
        "broken": "cannot be read as audio",
        "click": "holds only 0.05 s",
    }
    assert (corpus.clips.keys(), corpus.excluded.keys()) == (SENTENCES.keys(), causes.keys())
    for line, (name, cause) in enumerate(causes.items(), start=len(SENTENCES) + 1):
        assert cause in corpus.excluded[name].cause
        assert f"Excluded {name}: {speech / 'metadata.csv'}:{line}: " in caplog.text
    assert "long" not in decoded


def test_a_corpus_with_no_usable_clip_gives_an_example(speech):
    (speech / "metadata.csv").write_text("x|One\ny|Two\n")
    with pytest.raises(UsageError, match=r"None of the 2 clips.*metadata.csv:1: x is missing"):
        read(speech)


def test_exclusions_are_counted_and_checked(speech):
    assert read(speech, ["b"]).excluded.keys() == {"b"}
    with pytest.raises(UsageError, match="no recording z"):
        read(speech, ["z"])


def test_the_cache_follows_the_content_and_mends_itself(speech, monkeypatch):
    first = read(speech).clips
    first["a"].entry.with_suffix(".npy").write_bytes(b"cut short")
    soundfile.write(speech / "wavs" / "b.wav", tone(1), 16_000)
    analysed, mel = [], recordings.log_mel
    monkeypatch.setattr(recordings, "log_mel", lambda *x: analysed.append(1) or mel(*x))
    again = read(speech).clips
    assert len(analysed) == 2
    assert (len(again["a"].mel()), again["b"].frames) == (first["a"].frames, 86)


def test_kaldi_segments_are_cut_from_a_long_recording(tmp_path):
    root = tmp_path / "kaldi"
    root.mkdir()
    soundfile.write(
        root / "tape.wav", np.concatenate([tone(1), np.zeros(480_000), tone(2)]), 16_000
    )
    (root / "wav.scp").write_text("tape tape.wav\n")
    (root / "text").write_text("a One\nb Two\nc Three\n")
    (root / "segments").write_text("a tape 0 1\nb tape 31 33\nc tape 32 36\n")
    corpus = read(root)
    assert {name: clip.frames for name, clip in corpus.clips.items()} == {"a": 86, "b": 172}
    assert "runs past the end" in corpus.excluded["c"].cause


@pytest.mark.parametrize(
    ("folder", "count", "speakers", "first"),
    [
        ("hanzi-pinyin", 6, 1, "jin1 tian1 de5 tian1 qi4 fei1 chang2 hao3"),
        ("common-voice", 8, 2, "Not at this particular case"),
        ("jsonl-manifest", 6, 1, "Not at this particular case"),
        ("sovits-list", 6, 1, "Not at this particular case"),
        ("txt-beside-wav", 6, 1, "Not at this particular case"),
        ("opus-m4a", 6, 1, "Not at this particular case"),
    ],
)
def test_corpora_from_public_bug_reports_are_listed(shared, folder, count, speakers, first):
    listing = listed(shared / "inputs" / "speech" / folder)
    assert (len(listing.utterances), listing.problems, listing.warnings) == (count, {}, [])
    assert len({x.speaker for x in listing.utterances}) == speakers
    assert listing.utterances[0].text.startswith(first)


def test_the_report_shows_the_speakers_and_how_the_first_lines_were_read(speech):
    (speech / "metadata.csv").write_text("a|jo|The sun.\nb|al|The sea.\nc|jo|The sky.\n")
    data, features = settings(speech)
    report = corpus_report(SimpleNamespace(data=data, features=features))
    assert check.record(report)["speakers"] == {"al": 1, "jo": 2}
    line = f"metadata.csv:2: clip b, speaker al, text `The sea.`, audio {speech / 'wavs' / 'b.wav'}"
    assert line in check.listing(report)
    assert "Speakers:\n  jo: 2\n  al: 1\n" in check.listing(report)


def test_a_corpus_keeps_its_own_split_unless_data_valid_names_another(speech):
    rows = (speech / "metadata.csv").read_text().splitlines()
    (speech / "metadata.csv").unlink()
    (speech / "train.txt").write_text("\n".join(rows[:3]))
    (speech / "val.txt").write_text("\n".join(rows[3:]))
    corpus, data = read(speech), settings(speech)[0]
    assert corpus.split(data, {}) == {"train": ["a", "b", "c"], "valid": ["d", "e"]}
    assert corpus.split(replace(data, valid=["a"]), {})["valid"] == ["a"]


def test_a_thousand_speakers_are_all_stored_and_few_are_printed():
    report = CorpusReport("clip", {}, speakers={f"s{n}": 2 for n in range(1000)})
    assert len(check.record(report)["speakers"]) == 1000
    assert check.listing(report).count("\n") < 30
    assert "980 more, which check.json lists: 1,960" in check.listing(report)
