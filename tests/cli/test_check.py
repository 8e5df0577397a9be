import functools
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
from matplotlib.image import imread

from ampkit.audio.levels import measure_levels
from ampkit.cli import check as command
from ampkit.speech.corpus.demo import write_sentence
from tests.helpers import summary

pytestmark = pytest.mark.usefixtures("no_previews")


@pytest.fixture
def check(call, cache):
    return functools.partial(call, command, usual=[f"data.cache={cache}", "data.prepare_workers=1"])


def report(tmp_path):
    return json.loads((tmp_path / "runs" / "check.json").read_text())


def found(tmp_path, level):
    rows = [row for row in report(tmp_path)["problems"] if row["level"] == level]
    return "\n".join(f"{row['file']}:{row['line']}: {row['cause']}" for row in rows)


def change(path, edit, rate=None):
    samples, own = soundfile.read(path)
    soundfile.write(path, edit(samples), rate or own)


def test_every_flaw_of_a_speech_corpus_is_listed_by_line_and_training_agrees(
    check, train_speech, speech, tmp_path
):
    rows = {
        "missing": "The sun.",
        "broken": "The sun.",
        "silent": "The sun.",
        "crammed": "The sun. " * 20,
        "clipped": "The sun.",
        "quiet": "The sun.",
        "paused": "The sun. The sun.",
        "other": "The sun.",
        "long": "The sun rose on the shore, then set.",
        "odd": "The sun¤.",
    }
    wavs = speech / "wavs"
    for name in list(rows)[2:]:
        write_sentence(wavs / f"{name}.wav", "The sun.")
    shutil.copy(wavs / "a.wav", wavs / "spare.wav")
    (wavs / "broken.wav").write_text("Not audio.")
    change(wavs / "silent.wav", lambda x: 0 * x)
    change(wavs / "clipped.wav", lambda x: 0.7 * np.clip(4 * x / x.max(), -1, 1))
    change(wavs / "quiet.wav", lambda x: 0.003 * x / x.max())
    change(wavs / "paused.wav", lambda x: np.concatenate([x, np.zeros(50_000), x]))
    change(wavs / "other.wav", lambda x: np.repeat(x, 2), 32_000)
    with (speech / "metadata.csv").open("a", encoding="utf-8") as file:
        file.writelines(f"{name}|{text}\n" for name, text in rows.items())

    status, output = check("recipe=tacotron2", f"data.root={speech}")
    assert status == 0
    expected = {
        "error": {6: "is missing", 7: "cannot be read", 8: "is silent", 9: "characters for"},
        "warning": {10: "is clipped", 11: "nearly silent", 12: "s of silence", 13: "is at 32000 Hz"}
        | {14: "too long for", 15: "rare `¤`"},
    }
    for level, causes in expected.items():
        for line, cause in causes.items():
            assert re.search(f"metadata.csv:{line}: .*{cause}", found(tmp_path, level))
            assert re.search(f"metadata.csv:{line}: .*{cause}", output)
    assert "no line lists: spare.wav." in output
    assert "11 of 15 clips can be trained on" in output
    assert imread(tmp_path / "runs" / "check.png").std() > 0.1

    _, trained = train_speech(f"data.root={speech}")
    assert all(row["cause"] in trained for row in report(tmp_path)["problems"])
    assert summary(tmp_path / "run")["clips_excluded"] == report(tmp_path)["clips_excluded"] == 4


def test_every_flaw_of_a_singing_corpus_is_listed_in_one_pass(check, corpus, tmp_path):
    for suffix in (".wav", ".lab", ".musicxml"):
        shutil.copy(corpus / f"a{suffix}", corpus / f"d{suffix}")
    shutil.copy(corpus / "a.lab", corpus / "e.lab")
    score = (corpus / "a.musicxml").read_text("utf-8")
    lower = re.sub(r"<octave>(\d)", lambda x: f"<octave>{int(x[1]) - 1}", score)
    (corpus / "a.musicxml").write_text(lower, "utf-8")
    change(corpus / "b.wav", lambda x: np.pad(np.clip(2 * x / x.max(), -1, 1), (0, 8000)))
    (corpus / "d.wav").write_text("Not audio.")
    (corpus / "d.lab").write_text("0 100000 pau\n100000 x a\n200000 300000 i\n9 8 u\n")
    (corpus / "d.musicxml").write_text(score[:-40], "utf-8")

    status, output = check("recipe=mdn_svs", f"data.root={corpus}")
    assert (status, "3 of 5 songs" in output) == (0, True)
    for place in ("d.wav:None: cannot", "d.lab:2: ", "d.lab:4: ends", "d.musicxml:", "e.lab:None"):
        assert place in found(tmp_path, "error")
    for flaw in (r"a.musicxml.*an octave above", r"b.wav.*is clipped", r"b.lab:\d+: ends at 4.00"):
        assert re.search(flaw, found(tmp_path, "warning"))
    assert report(tmp_path)["symbols"].keys() >= {"a", "i"}


def test_a_corpus_with_nothing_usable_is_listed_whole_and_fails(check, speech, tmp_path):
    (speech / "metadata.csv").write_text("".join(f"no{n}|The sun.\n" for n in range(80)))
    status, output = check("recipe=tacotron2", f"data.root={speech}")
    assert (status, output.count("is missing")) == (2, 80)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Set recipe=mdn_svs"),
        (["recipe=minimal"], "Set recipe=mdn_svs"),
        (["recipe=tacotron2", "root=x"], "Did you mean data.root?"),
        (["recipe=tacotron2", "data.root=x"], "does not exist"),
    ],
)
def test_mistakes(check, tmp_path, arguments, message):
    status, output = check(*arguments)
    assert (status, message in output, list(tmp_path.iterdir())) == (2, True, [])


def test_the_wrong_recipe_for_a_corpus_is_pointed_out(check, songs, sentences):
    assert "recipe=tacotron2" in check("recipe=mdn_svs", f"data.root={sentences}")[1]
    assert "recipe=mdn_svs" in check("recipe=tacotron2", f"data.root={songs}")[1]


@pytest.mark.parametrize("rate", [8000, 48_000, 192_000])
def test_a_loud_clean_tone_is_not_clipped_and_one_channel_that_clips_is(tmp_path, rate):
    tone = np.sin(2 * np.pi * 110 * np.arange(rate) / rate)
    for wave, clipped in (
        (0.9 * tone, False),
        (np.stack([tone / 9, tone.clip(-0.5, 0.5)], 1), True),
    ):
        soundfile.write(tmp_path / "x.wav", wave, rate)
        assert bool(measure_levels(tmp_path / "x.wav").flaws(tmp_path / "x.wav")) == clipped


def test_an_mp3_that_was_cut_from_a_stream_is_read_and_its_clipping_is_found(tmp_path):
    soundfile.write(tmp_path / "x.mp3", (3 * np.sin(np.arange(44_100) / 20)).clip(-1, 1), 44_100)
    (tmp_path / "x.mp3").write_bytes((tmp_path / "x.mp3").read_bytes()[1000:])
    assert "is clipped" in measure_levels(tmp_path / "x.mp3").flaws(tmp_path / "x.mp3")[0].cause


def test_real_speech_has_no_errors(check, shared, tmp_path):
    assert check("recipe=tacotron2", f"data.root={shared / 'corpora' / 'ljspeech'}")[0] == 0
    assert (report(tmp_path)["clips_usable"], found(tmp_path, "error")) == (24, "")
    assert all("rare" in line for line in found(tmp_path, "warning").splitlines())
