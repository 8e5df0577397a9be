"""One reader for each way of laying a corpus out, and the choice between them."""

from collections.abc import Callable

from ampkit.speech.corpus.layouts import common_voice, json_lines, kaldi, lists, text_files
from ampkit.speech.corpus.manifest import Format, Manifest, Source

Reader = Callable[[Source], Manifest]

_READERS: dict[Format, Reader] = {
    "ljspeech": lists.read,
    "path_text": lists.read,
    "path_speaker_text": lists.read,
    "path_text_speaker": lists.read,
    "gpt_sovits": lists.read,
    "coqui": lists.read,
    "common_voice": common_voice.read,
    "jsonl": json_lines.read,
    "kaldi": kaldi.read,
    "text_files": text_files.read,
    "speaker_text_files": text_files.read,
}


def read_manifest(source: Source) -> Manifest:
    """Read a source in its format, or in the one that it is recognised to have."""
    reader = _READERS[source.format] if source.format else _recognise(source)
    return reader(source)


def _recognise(source: Source) -> Reader:
    if source.path.is_dir():
        return text_files.read
    if source.path.name.lower() == "wav.scp":
        return kaldi.read
    if json_lines.recognises(source):
        return json_lines.read
    if common_voice.recognises(source):
        return common_voice.read
    return lists.read
