"""Someone else's files run no code, write nowhere of their choosing, and show as plain text."""

import os
import shutil

import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.plugin_util import markdown_to_safe_html

from ampkit import TensorBoardLogger
from ampkit.cli import audit, check, evaluate, export, replay, synthesise, train
from ampkit.report.figures import lettering, render
from tests.helpers import ROOT, events

STORED = ROOT / "tests" / "stored"
COMMANDS = [
    (train, ["run=run"]),
    (train, ["init_from=run", "run=child"]),
    (evaluate, ["run=run", "checkpoint=last"]),
    (audit, ["run=run", "checkpoint=last"]),
    (export, ["run=run", "checkpoint=last", "format=mels", "out=out"]),
    (synthesise, ["run=run", "checkpoint=last", "text=The sun.", "out=out.wav"]),
]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def plant(name, change, tmp_path):
    stored = torch.load(STORED / name, weights_only=True)
    change(stored)
    for target in ("last.pt", "best.pt"):
        (path := tmp_path / "run" / "checkpoints" / target).parent.mkdir(
            parents=True, exist_ok=True
        )
        torch.save(stored, path)
    return path


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.update(prepared={"x": Payload()}),
        lambda x: x["config"].update(recipe="theirs.py:Theirs"),
        lambda x: x["config"].update(recipe="own:theirs.py:Theirs"),
        lambda x: x["config"].update(size="${oc.env:HOME}"),
        lambda x: x["config"]["optimizer"].update(_target_="os.mkdir", path="ran"),
        lambda x: x.update(config=None),
        lambda x: x.update(format_version=99),
    ],
)
def test_a_strangers_file_is_refused_and_runs_nothing(call, tmp_path, change):
    (tmp_path / "theirs.py").write_text("import os; os.mkdir('ran')")
    plant("tacotron2-1.pt", change, tmp_path)
    results = [call(command, *arguments) for command, arguments in COMMANDS]
    results.append(call(replay, f"incident={plant('incident-1.pt', change, tmp_path)}"))
    assert [(status, ".pt: " in output) for status, output in results] == [(2, True)] * 7
    assert {path.name for path in tmp_path.iterdir()} == {"run", "theirs.py"}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.update(prepared={}),
        lambda x: x.update(model={"a": 1}),
        lambda x: x.update(ema=3, batches=[]),
        lambda x: x.update(progress={"later": 1}, turn="x"),
        lambda x: x["config"]["data"].update(root="a\0"),
    ],
)
def test_a_file_with_the_wrong_contents_gets_a_message(call, tmp_path, change):
    plant("tacotron2-1.pt", change, tmp_path)
    statuses = [call(command, *arguments)[0] for command, arguments in COMMANDS]
    statuses.append(call(replay, f"incident={plant('incident-1.pt', change, tmp_path)}")[0])
    assert statuses == [2] * 7


def test_a_stored_file_does_not_choose_where_we_write(
    call, tmp_path, sentences, cache, monkeypatch, no_previews
):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: cache)
    (tmp_path / "home").mkdir()

    def redirect(stored):
        stored["config"]["data"] |= {"root": str(sentences), "cache": str(tmp_path / "home")}
        stored["config"]["run"] = str(tmp_path / "elsewhere")

    plant("tacotron2-1.pt", redirect, tmp_path)
    for command, arguments in COMMANDS[:1:-1] + COMMANDS[:1]:
        assert call(command, *arguments)[0] == 0
    assert {path.name for path in tmp_path.iterdir()} == {"run", "home", "out", "out.wav"}
    assert list((tmp_path / "home").iterdir()) == []


def test_a_cache_that_the_user_chose_is_kept_on_a_resume(train_speech, tmp_path, no_previews):
    train_speech(f"data.cache={tmp_path / 'mine'}")
    shutil.rmtree(entries := next((tmp_path / "mine").glob("mel*")))
    assert train_speech("run=run", bare=True)[0] == 0
    assert entries.is_dir()


def test_a_corpus_is_left_as_it_was_and_cannot_command_the_terminal(call, speech, cache):
    with (speech / "metadata.csv").open("a", encoding="utf-8") as file:
        file.write("[bold]:smile:\x1b[2J\u202e$\\frac$|The sun.\n")
    before = sorted(speech.rglob("*"))
    _, output = call(check, "recipe=tacotron2", f"data.root={speech}", f"data.cache={cache}")
    assert r"[bold]:smile:\x1b[2J\u202e$/frac$ is missing" in output
    assert sorted(speech.rglob("*")) == before
    assert "\x1b" not in call(check, "recipe=tacotron2", "data.root=\x1b[2J")[1]


@pytest.mark.parametrize(
    "text",
    [
        "![x](http://127.0.0.1/x)",
        "a_b_ *c*\n# d",
        "```\n<b>e</b>\n````\n[f](g)",
        "1. h",
        "a\r```\r*b*",
    ],
)
def test_text_in_tensorboard_is_not_markdown(tmp_path, text):
    log = TensorBoardLogger(tmp_path)
    log.text("plain", text, 0)
    log.text("meant", "*so*", 0, markdown=True)
    log.close()
    plain, meant = (
        markdown_to_safe_html(
            events(tmp_path).Tensors(f"{x}/text_summary")[0].tensor_proto.string_val[0]
        )
        for x in ("plain", "meant")
    )
    assert "<" not in plain.removeprefix("<pre><code>").removesuffix("</code></pre>")
    assert "<em>" in meant


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", [r"$\frac$", "歌\U000e0041\x1b", "x" * 10_000, "_a"])
def test_text_in_a_figure_is_drawn_with_no_error_and_no_missing_glyph(text):
    figure = Figure()
    figure.text(0.1, 0.5, "").set(**lettering(text))
    assert render(figure).min() < 128
