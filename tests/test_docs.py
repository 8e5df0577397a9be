"""Running what the docs show, on tiny corpora under the names that they use."""

import importlib
import json
import re
import shlex
import shutil
import sys
import tomllib
import types
from contextlib import chdir

import pytest
from torch.distributed.run import get_args_parser

from ampkit.cli import export, train
from ampkit.cli.overrides import key_of, key_types
from ampkit.singing.score import read_score
from tests.helpers import (
    PINNED,
    ROOT,
    SENTENCES,
    TINY,
    TINY_SPEECH,
    TINY_VOCODER,
    blocks,
    summary,
    write_speech,
)
from tests.mdn_svs.nnsvs_folders import write_dump, write_prepared
from tests.singing.songs import as_ust

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
SMALL = {"recipe=mdn_svs": TINY, "recipe=tacotron2": TINY_SPEECH, "recipe=vocoder": TINY_VOCODER}
# The demos, with no data.root, have tests of their own. Here they would only take time.
CORPUS = {"recipe=mdn_svs": "data.root=my-songs", "debug=faults": "data.root=my-speech"}


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    text += "".join(blocks(page, "powershell")).replace("`\n", "")
    return [shlex.split(line, comments=True) for line in text.splitlines()]


@pytest.fixture(scope="module")
def home(tmp_path_factory, songs, cache):
    home = tmp_path_factory.mktemp("home")
    with chdir(home):
        for name in ("my-songs", "new-songs", "pjs"):
            shutil.copytree(songs, name)
        write_speech(home / "my-speech", SENTENCES | {"f": "Hello, world. It cost five dollars."})
        for name in ("new-speech", "arctic-slt"):
            shutil.copytree("my-speech", name)
        shutil.copy(songs / "b.musicxml", "song.musicxml")
        (home / "song.ust").write_text(as_ust(read_score(songs / "b.musicxml", None)[0]), "utf-8")
        usual = [*PINNED[:2], f"data.cache={cache}", "train.max_steps=1", "data.valid=a"]
        singer = ["recipe=mdn_svs", "data.root=my-songs", "run=runs/singer", *TINY]
        speaker = ["recipe=tacotron2", "data.root=my-speech", "run=runs/speaker", *TINY_SPEECH]
        assert train.main([*singer, *usual]) == 0
        assert train.main([*speaker, *usual, "features.english=true"]) == 0
        shutil.copytree("runs/singer", "runs/demo")
        shutil.copy("song.musicxml", "runs/demo/samples/try-me.musicxml")
        assert export.main(["run=runs/singer", "format=nnsvs", "out=packed-voice"]) == 0
        write_prepared(songs, cache, home / "my-recipe" / "data")
        write_dump(home / "runs" / "singer", home / "made", relative_f0=False)
        shutil.copytree("made/spk", "my-recipe/dump/singer")
        shutil.copy("made/q.hed", "my.hed")
        for source, target in (
            ("packed-voice/trained/acoustic_model.pth", "exp/acoustic/best_loss.pth"),
            (ROOT / "tests/stored/incident-1.pt", "runs/speaker/incidents/step-00000120-main.pt"),
        ):
            (home / target).parent.mkdir(parents=True)
            shutil.copy(source, target)
    return home


def shrink(words, cache):
    """Keep a command's keys, but make its run a small one."""
    if words[0] not in ("ampkit-train", "ampkit-check"):
        return words
    words = [x.replace("=48000", "=16000").replace("size=base", "size=small") for x in words]
    kept = [x for x in words if key_of(x) != "train.max_steps"]
    more = [f"data.cache={cache}", "device=cpu", "train.max_steps=2"]
    more += [CORPUS[x] for x in words if x in CORPUS]
    if "run=runs/singer" not in words and "run=runs/speaker" not in words:
        more += [key for x in words for key in SMALL.get(x, [])]
    return kept + [x for x in more if key_of(x) not in map(key_of, kept)]


def run(call, words, cache):
    if words[0] == "torchrun":  # Launching is tested with the ranks.
        launch = get_args_parser().parse_args(words[1:])
        assert (launch.module, launch.training_script) == (True, "ampkit")
        words = ["ampkit-train", *launch.training_script_args]
    if words[0] in PROGRAMS:
        module = importlib.import_module(PROGRAMS[words[0]].partition(":")[0])
        status, output = call(module, *shrink(words, cache)[1:])
        assert status == 0, f"{words}\n{output}"
    elif words[0] == "python":  # Benchmarks take minutes, and dev.py is what runs these tests.
        source = (ROOT / words[1]).read_text("utf-8")
        assert all(f'"{flag}"' in source for flag in words if flag.startswith("--"))
    else:  # TensorBoard is started by the dashboard's test.
        assert words[:2] in (["tensorboard", "--logdir"], ["pip", "install"])


@pytest.mark.parametrize(
    "page", [x for x in PAGES if commands(x) or blocks(x, "python")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_a_pages_code_and_commands_run(call, home, tmp_path, cache, monkeypatch, no_previews, page):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
        if "class MyModel" in code:
            (tmp_path / "my_model.py").write_text(code)
    for text in blocks(page, "yaml"):  # Each has its path in a comment.
        path = tmp_path / re.search(r"^# (\S+\.yaml)$", text, re.MULTILINE)[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    try:
        for words in commands(page):
            run(call, words, cache)
    finally:
        sys.modules.pop("my_model", None)


@pytest.mark.slow
def test_the_notebook_keeps_its_run_and_cache_on_the_drive_and_resumes(
    call, sentences, tmp_path, monkeypatch
):
    drive = tmp_path / "my drive"
    shutil.copytree(sentences, drive / "MyDrive" / "my-speech")
    mount = types.SimpleNamespace(mount=str)
    played = []
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(drive=mount))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(Audio=played.append))
    cells = json.loads((ROOT / "notebooks" / "colab.ipynb").read_text("utf-8"))["cells"]
    for _ in range(2):
        names = {}
        for code in ("".join(x["source"]) for x in cells if x["cell_type"] == "code"):
            if code.startswith("!"):
                run(call, shlex.split(code[1:].format(**names)), None)
            elif not code.startswith("%"):
                exec(code.replace("/content/drive", drive.as_posix()), names)
    assert list(tmp_path.iterdir()) == [drive]
    assert summary(drive / "MyDrive" / "ampkit-runs" / "my-voice")["steps_attempted"] == 2
    assert len(list(drive.glob("MyDrive/ampkit-cache/*/*.npy"))) == len(SENTENCES)
    assert (drive / played[0]).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_keys_exist(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles}
    keys = re.findall(r"`((?:data|train|features|loss|optimizer|scheduler)\.[a-z_0-9]+)[`=]", text)
    assert set(keys) <= key_types().keys()
