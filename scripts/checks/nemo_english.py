"""Score the English rules on NeMo-text-processing's test cases, by class.

    git clone --depth 1 https://github.com/NVIDIA/NeMo-text-processing
    python scripts/checks/nemo_english.py NeMo-text-processing --failures

A case passes if the words are the same, whatever their case and punctuation. NeMo writes "one
hundred and one" and "PM" where ampkit writes "one hundred one" and "P M", so a second, lenient
score also ignores "and" and the spaces between words.
"""

import argparse
import re
from pathlib import Path

from ampkit.io import read_text
from ampkit.speech.text.english import spell_out

_CASES = Path("tests/nemo_text_processing/en/data_text_normalization")
# NeMo's other files test its spacing and punctuation, or list several readings for audio to choose.
_CLASSES = (
    "address cardinal date decimal electronic fraction math measure money ordinal range roman "
    "serial telephone time whitelist"
)


def read_cases(checkout: Path, name: str) -> list[tuple[str, str]]:
    """Return each written text of a class, with NeMo's reading."""
    lines = read_text(checkout / _CASES / f"test_cases_{name}.txt").splitlines()
    cases = (line.partition("~") for line in lines if "~" in line)
    return [(written, reading) for written, _, reading in cases]


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def letters(text: str) -> str:
    return "".join(word for word in words(text) if word != "and")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a clone of NVIDIA/NeMo-text-processing")
    parser.add_argument("--failures", action="store_true", help="list the cases that fail both")
    arguments = parser.parse_args()
    if not (arguments.checkout / _CASES).is_dir():
        parser.error(f"{arguments.checkout} has no {_CASES}. Name a clone of NeMo-text-processing.")

    rows = {}
    for name in _CLASSES.split():
        cases = read_cases(arguments.checkout, name)
        same = lenient = 0
        for written, theirs in cases:
            ours = spell_out(written)
            same += words(ours) == words(theirs)
            if letters(ours) == letters(theirs):
                lenient += 1
            elif arguments.failures:
                print(f"{name}: {written}\n  ampkit: {ours}\n  NeMo:   {theirs}")
        rows[name] = [len(cases), same, lenient]
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]

    print("| Class | Cases | Same words | Lenient |\n|---|---|---|---|")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    main()
