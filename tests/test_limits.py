import importlib
import os
from pathlib import Path

import pytest
from oversized import CASES, set_up

from ampkit.audio.io import probe
from ampkit.errors import BadFile
from ampkit.io import read_text
from ampkit.singing.features.questions import parse_questions


@pytest.mark.parametrize("name", CASES)
def test_an_input_past_a_limit_is_refused_by_name(call, tmp_path, name):
    command, keys = set_up(CASES[name], tmp_path)
    status, output = call(importlib.import_module(f"ampkit.cli.{command}"), *keys)
    (tmp_path / CASES[name].file).unlink()
    assert status == 2
    file = CASES[name].file.replace("clip.wav", "metadata.csv:1")  # A clip is known by its line.
    assert any(CASES[name].refusal in line and file in line for line in output.splitlines())
    assert len(output) < 1500


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("read", [read_text, probe])
def test_a_pipe_is_not_waited_for(tmp_path, read):
    os.mkfifo(tmp_path / "x")
    with pytest.raises(BadFile, match="is a pipe"):
        read(tmp_path / "x")


def test_many_wildcards_are_matched_without_backtracking():
    (question,) = parse_questions('QS "q" {*' + "x*" * 60 + "y}", Path("q.hed"))
    assert [question.answer("x" * n + end) for n, end in ((300, "z"), (60, "y"), (59, "y"))] == [
        *(0, 1, 0)
    ]
