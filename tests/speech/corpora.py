"""Writing small corpora whose audio files are empty, which is enough for them to be listed."""

import json

from ampkit.speech.corpus.discovery import list_corpus

SAID = [
    "Not at this particular case, Tom.",
    "For the twentieth time that evening the two men shook hands.",
    "Will we ever forget it?",
    "He turned sharply, and faced the table across the room.",
    "Your letter came just in time.",
    "And you always want to see it in the superlative degree, do you not?",
]


def put(root, files=(), audio=()):
    """Write `files`, from each path to its text, and an empty file for each path in `audio`."""
    for name, text in (dict(files) | dict.fromkeys(audio, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")
    return root


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def listed(root, chosen=None, audio=None):
    return list_corpus(root, chosen, None, audio)


def clips(root, chosen=None, audio=None):
    """Return each clip's speaker and text, of a corpus that has no flawed clip."""
    listing = listed(root, chosen, audio)
    assert listing.problems == {}
    return {x.name: (x.speaker, x.text) for x in listing.utterances}
