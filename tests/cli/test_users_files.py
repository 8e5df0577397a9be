"""A command replaces or deletes only what ampkit wrote and nobody has edited since."""

import ast
import shutil

import pytest
import soundfile
import torch

from ampkit import outputs
from ampkit.cli import audit, check, evaluate, export, synthesise
from ampkit.cli import train as train_command
from ampkit.singing.corpus.demo import write_song
from tests.helpers import PINNED, ROOT, SENTENCES, last_checkpoint, summary, write_speech

MINE = b"The user's own."


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name != ".ampkit-lock")
    return {x.relative_to(folder): x.read_bytes() for x in files}


def put(path, content=MINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def voice(tmp_path, songs, sentences, cache):
    """Put a stored voice in `run`, and return the keys that open it."""

    def open_as(recipe):
        for name in ("last.pt", "best.pt"):
            stored = ROOT / "tests" / "stored" / f"{recipe}-1.pt"
            put(tmp_path / "run" / "checkpoints" / name, stored.read_bytes())
        root = songs if recipe == "mdn_svs" else sentences
        return ["run=run", f"data.root={root}", f"data.cache={cache}"]

    return open_as


def test_singing_in_a_corpus_folder_leaves_the_recording_and_its_labels(call, voice, corpus):
    voice("mdn_svs")
    before = contents(corpus)
    keys = ["run=run", "score=corpus/a.musicxml", "out=corpus/a.wav", "labels=corpus/a.lab"]
    status, output = call(synthesise, *keys, "figure=corpus/a.png")
    assert (status, "a.wav, " in output, "a.lab: would be replaced" in output) == (2, True, True)
    assert contents(corpus) == before
    assert call(synthesise, *keys, "overwrite=true")[0] == 0
    assert call(synthesise, *keys, "transpose=2")[0] == 0  # They are ampkit's now.
    assert contents(corpus).keys() == before.keys()


def test_speaking_into_a_folder_is_refused_before_any_line_is_spoken(call, voice, tmp_path):
    voice("tacotron2")
    put(tmp_path / "lines.txt", b"The sun.\nA rose.\n")
    theirs = put(tmp_path / "spoken" / "0002.wav")
    status, output = call(synthesise, "run=run", "text_file=lines.txt", "out=spoken")
    assert (status, f"{theirs}: would be replaced" in output) == (2, True)
    assert list(contents(theirs.parent).values()) == [MINE]


@pytest.mark.parametrize(
    ("command", "keys", "name"),
    [
        (synthesise, ["text=A rose."], "x.wav"),
        (synthesise, ["text=A rose."], "x.npy"),
        (evaluate, [], "x.json"),
        (audit, [], "x.png"),
        (check, ["recipe=tacotron2"], "x.json"),
    ],
)
@pytest.mark.slow
def test_each_command_replaces_its_own_output_until_it_is_edited(
    call, voice, tmp_path, command, keys, name
):
    keys = [*voice("tacotron2")[: 1 if command is synthesise else 3], *keys, f"out={name}"]
    assert [call(command, *keys)[0] for _ in range(2)] == [0, 0]
    edited = put(tmp_path / name, (tmp_path / name).read_bytes() + b"\n").read_bytes()
    status, output = call(command, *keys)
    assert (status, name in output, (tmp_path / name).read_bytes()) == (2, True, edited)
    assert call(command, *keys, "overwrite=maybe")[0] == 2
    assert call(command, *keys, "overwrite=true")[0] == 0
    assert (tmp_path / name).read_bytes() != edited


@pytest.mark.parametrize("overwrite", ["false", "true"])
def test_checking_an_unusable_corpus_deletes_no_picture(call, speech, cache, tmp_path, overwrite):
    for path in speech.glob("wavs/*"):
        put(path)
    picture = put(tmp_path / "voice.png")
    keys = [f"data.root={speech}", f"data.cache={cache}", f"overwrite={overwrite}"]
    assert call(check, "recipe=tacotron2", "out=voice.json", *keys)[0] == 2
    assert picture.read_bytes() == MINE


@pytest.mark.parametrize(
    ("recipe", "format", "name"),
    [
        ("mdn_svs", "nnsvs", "character.txt"),
        ("mdn_svs", "nnsvs", "kana2phonemes.table"),
        ("tacotron2", "mels", "training.txt"),
    ],
)
def test_an_export_may_move_and_gain_files_but_its_edits_are_kept(
    call, voice, tmp_path, recipe, format, name
):
    keys = [*voice(recipe), f"format={format}"]
    assert call(export, *keys, "out=first")[0] == 0
    out = (tmp_path / "first").rename(tmp_path / "moved")
    icon = put(out / "icon.png")
    assert call(export, *keys, "out=moved")[0] == 0
    put(out / name)
    before = contents(out)
    status, output = call(export, *keys, "out=moved")
    assert (status, f"{name}: would be replaced" in output, contents(out)) == (2, True, before)
    assert call(export, *keys, "out=moved", "overwrite=true")[0] == 0
    assert (icon.read_bytes(), (out / name).read_bytes() != MINE) == (MINE, True)


@pytest.mark.usefixtures("no_previews")
def test_pruning_leaves_copies_and_edited_checkpoints(train_speech, tmp_path):
    train_speech("train.max_steps=2", "train.checkpoint_every=1")
    folder = tmp_path / "run" / "checkpoints"
    for name in ("step-00000002-KEEP.pt", "step-00000000.pt"):
        shutil.copy(folder / "last.pt", folder / name)
    put(folder / "step-00000001.pt")
    put(folder / ".notes.partial")
    assert train_speech("train.max_steps=6", "overwrite=true")[0] == 0
    numbers = ["00000000", "00000001", "00000002-KEEP", "00000005", "00000006"]
    assert sorted(x.stem for x in folder.glob("step-*")) == [f"step-{x}" for x in numbers]
    assert (folder / ".notes.partial").exists()


@pytest.mark.parametrize("name", ["samples/recording.wav", "config.yaml", "metrics.jsonl"])
def test_a_run_in_a_folder_of_the_users_is_refused_by_the_files_name(train_speech, tmp_path, name):
    theirs = put(tmp_path / "run" / name)
    status, output = train_speech()
    assert (status, theirs.name in output) == (2, True)
    assert list(contents(tmp_path / "run").values()) == [MINE]


@pytest.mark.slow
def test_a_run_shares_its_folder_with_the_users_other_files(train_speech, tmp_path):
    theirs = [put(tmp_path / "run" / name) for name in ("samples/mine.wav", "notes.txt", ".lock")]
    assert train_speech()[0] == 0
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write("# It sounded hoarse here.\n")
    run = (tmp_path / "run").rename(tmp_path / "moved")
    assert train_speech("run=moved", "train.max_steps=2")[0] == 0
    assert [(run / x.relative_to(tmp_path / "run")).read_bytes() for x in theirs] == [MINE] * 3
    assert "hoarse" in (run / "metrics.jsonl").read_text()
    assert soundfile.info(run / "samples" / "predicted.wav").frames


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize("name", ["config.yaml", "summary.json", "checkpoints/best.pt"])
def test_a_resume_over_an_edited_file_is_refused(train_speech, tmp_path, name):
    train_speech()
    path = tmp_path / "run" / name
    if path.suffix == ".pt":
        torch.save(torch.load(path) | {"note": "mine"}, path)
    else:
        put(path, path.read_bytes() + b"\n")
    before = contents(tmp_path / "run")
    status, output = train_speech("train.max_steps=2")
    assert (status, f"{path}: would be" in output, contents(tmp_path / "run")) == (2, True, before)


@pytest.mark.usefixtures("no_previews")
def test_a_last_checkpoint_that_the_user_made_is_resumed_and_kept(train_speech, tmp_path):
    train_speech()
    last = tmp_path / "run" / "checkpoints" / "last.pt"
    shutil.copy(last.with_name("best.pt"), last)
    assert train_speech("train.max_steps=2")[0] == 0
    assert not list(last.parent.glob("*.kept*"))
    torch.save(torch.load(last) | {"note": "mine"}, last)
    theirs = last.read_bytes()
    assert train_speech("train.max_steps=3")[0] == 0
    assert last.with_name("last.pt.kept").read_bytes() == theirs


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.slow
def test_a_run_with_no_record_of_its_files_resumes(train_speech, tmp_path, edited):
    """As one of the first release is."""
    train_speech("train.keep=1")
    (run := tmp_path / "run").joinpath(outputs.RECORD).unlink()
    run = run.rename(tmp_path / "old")
    shutil.copy(run / "checkpoints" / "last.pt", run / "checkpoints" / "step-00000001-KEEP.pt")
    if edited:
        put(run / "config.yaml", (run / "config.yaml").read_bytes() + b"# Mine.\n")
    status, output = train_speech("run=old", "train.max_steps=2")
    assert (status, "replaced" in output, (run / "config.yaml.kept").exists()) == (0, False, edited)
    names = sorted(path.stem for path in (run / "checkpoints").iterdir())
    assert names == ["best", "last", "step-00000001-KEEP", "step-00000002"]


OWN = """
from pathlib import Path
from ampkit.recipes.minimal import Minimal


class Writer(Minimal):
    export_formats = ("text",)

    def preview(self, batch, log, step, samples):
        for name in ("recording.wav", "step.txt"):
            (samples / name).write_text(str(step))

    def synthesise(self, request):
        Path(request.out).write_text(request.text)

    def export(self, format, out):
        out.mkdir(exist_ok=True)
        (out / "weights.txt").write_text("weights")
"""


def test_a_users_own_recipe_is_held_to_the_same_rule(call, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    put(tmp_path / "a_writer.py", OWN.encode())
    theirs, keys = put(tmp_path / "run/samples/recording.wav"), ["recipe=a_writer.py:Writer"]
    status, output = call(train_command, *keys, *PINNED, "train.max_steps=2")
    assert (status, f"{theirs}: would be replaced" in output) == (0, True)
    assert (theirs.read_bytes(), theirs.with_name("step.txt").read_text()) == (MINE, "2")
    for command, key, out, name in [
        (synthesise, "text=a", "said.txt", "said.txt"),
        (export, "format=text", "exported", "exported/weights.txt"),
    ]:
        arguments = ["run=run", *keys, key, f"out={out}"]
        assert [call(command, *arguments)[0] for _ in range(2)] == [0, 0]
        edited = put(tmp_path / name)
        assert (call(command, *arguments)[0], edited.read_bytes()) == (2, MINE)


OPTIONS = """
from dataclasses import dataclass
from pathlib import Path
from ampkit.recipes.minimal import Minimal


@dataclass
class Options:
    out: str
    speed: float = 1.0
    whisper: bool = False


class Tunable(Minimal):
    synthesis_options = Options

    def synthesise(self, request):
        Path(request.out).write_text(repr((request.speed, request.whisper)))
"""


def test_a_recipe_declares_its_own_keys_for_synthesis(call, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    put(tmp_path / "a_tunable.py", OPTIONS.encode())
    recipe = "recipe=a_tunable.py:Tunable"
    call(train_command, recipe, *PINNED, "train.max_steps=1")
    keys = ["run=run", recipe, "out=x.txt"]
    assert call(synthesise, *keys, "speed=1.5", "whisper=true")[0] == 0
    assert (tmp_path / "x.txt").read_text() == "(1.5, True)"
    assert "Did you mean speed?" in call(synthesise, *keys, "sped=2")[1]
    assert "speed must be a number" in call(synthesise, *keys, "speed=fast")[1]
    put(tmp_path / "x.txt")
    assert call(synthesise, *keys)[0] == 2


def test_a_file_is_still_ampkits_if_a_kill_kept_its_successor_from_landing(tmp_path, monkeypatch):
    outputs.write(path := tmp_path / "x.txt", "first")
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_bytes", lambda *_: None)
        outputs.write(path, "second")
    outputs._known.clear()
    assert (path.read_text(), outputs.is_theirs(path)) == ("first", False)


def test_an_empty_file_may_be_replaced_and_a_dangling_link_may_not(tmp_path):
    outputs.write(put(tmp_path / "reserved.wav", b""), "sound")
    (link := tmp_path / "link.wav").symlink_to(tmp_path / "unplugged" / "x.wav")
    with pytest.raises(outputs.WouldOverwrite, match=r"link\.wav"):
        outputs.write(link, "sound")


def test_only_the_cache_and_previews_write_without_asking():
    writers = {"write_bytes", "write_text", "write_wav", "unlink", "rmtree"}
    found = set()
    for path in (x for top in ("ampkit", "recipes") for x in (ROOT / top).rglob("*.py")):
        calls = (x.func for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.Call))
        if any(getattr(x, "id", getattr(x, "attr", "")) in writers for x in calls):
            found.add(path.stem)
    # run_dir.py deletes its lock, and the demo corpora live in the cache.
    assert found == {"io", "outputs", "cache", "index", "demo", "evaluation", "run_dir"}


@pytest.mark.usefixtures("no_previews")
@pytest.mark.slow
class TestResumingOnACorpus:
    def refused(self, train, root, run):
        before = contents(run)
        status, output = train(f"data.root={root}", "train.max_steps=2")
        assert (status, "init_from=" in output, contents(run)) == (2, True, before)
        return output

    def test_another_speaker_of_the_same_sentences_is_refused(self, train_speech, speech, tmp_path):
        train_speech(f"data.root={speech}")
        write_speech(speech, SENTENCES, pitch=230.0)
        assert "differ in pitch or length" in self.refused(train_speech, speech, tmp_path / "run")
        assert train_speech(f"data.root={speech}", "train.max_steps=2", "overwrite=true")[0] == 0
        assert train_speech(f"data.root={speech}", "train.max_steps=3")[0] == 0

    def test_other_recordings_are_refused_by_a_format_1_run_too(
        self, train_speech, voice, tmp_path
    ):
        keys = voice("tacotron2")[::2]
        other = write_speech(tmp_path / "ben", {"x": "A sun.", "y": "The rose."})

        def resume(root, _):
            return train_speech(*keys, root, "train.max_steps=99", bare=True)

        assert "0 of its 2 recordings" in self.refused(resume, other, tmp_path / "run")

    def test_a_format_1_run_is_compared_with_its_last_corpus(self, train_speech, tmp_path):
        train_speech()
        stored = last_checkpoint(run := tmp_path / "run")
        torch.save(stored | {"format_version": 1}, run / "checkpoints" / "last.pt")
        other = write_speech(tmp_path / "ben", SENTENCES, pitch=120.0)
        assert "differ in pitch or length" in self.refused(train_speech, other, run)

    def test_another_singer_is_refused(self, train, tmp_path):
        train("train.max_steps=1")
        for seed, name in enumerate("abc", start=7):
            write_song(tmp_path / "other" / name, seed=seed, phrases=1)
        self.refused(train, tmp_path / "other", tmp_path / "run")

    @pytest.mark.parametrize("change", ["renamed", "grown", "shrunk", "filtered", "retyped"])
    def test_one_that_has_changed_resumes(self, train_speech, speech, tmp_path, change):
        train_speech()
        texts = dict(SENTENCES)
        if change == "renamed":
            texts = {f"anna_{name}": text for name, text in texts.items()}
        elif change == "grown":
            texts |= {f"new{n}": "The sun" + " ran" * n + "." for n in range(1, 7)}
        elif change == "shrunk":
            texts = {name: texts[name] for name in "abc"}
        write_speech(speech, texts)
        if change == "retyped":
            put(speech / "metadata.csv", (speech / "metadata.csv").read_bytes().replace(b",", b""))
        for path in speech.glob("wavs/*") if change == "filtered" else ():
            samples, rate = soundfile.read(path)
            soundfile.write(path, 0.3 * (samples[1:] + samples[:-1]), rate)
        assert train_speech(f"data.root={speech}", "train.max_steps=2")[0] == 0
        assert last_checkpoint(tmp_path / "run")["steps_attempted"] == 2
        assert summary(tmp_path / "run")["status"] == "finished"
