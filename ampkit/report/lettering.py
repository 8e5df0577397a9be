"""Drawing users' text as it is: never as mathematics, and never as empty boxes."""

import functools
from collections.abc import Set
from typing import Any

from matplotlib import font_manager

# matplotlib's own font, then those for Japanese, Chinese and Korean that systems come with.
_FAMILIES = (
    *("DejaVu Sans", "Noto Sans CJK JP", "Hiragino Sans", "Apple SD Gothic Neo"),
    *("Yu Gothic", "Microsoft YaHei", "Malgun Gothic"),
)
_LONGEST = 40


def lettering(text: str) -> dict[str, Any]:
    """Return a matplotlib `Text`'s properties. What no font has is written as its code point."""
    fonts = _fonts()
    drawable = (x.isprintable() and any(ord(x) in has for has in fonts.values()) for x in text)
    parts = (x if fits else f"U+{ord(x):04X}" for x, fits in zip(text, drawable, strict=True))
    whole = "".join(parts)
    shown = whole if len(whole) <= _LONGEST else f"{whole[: _LONGEST - 1]}…"
    return {"text": shown, "fontfamily": list(fonts), "parse_math": False}


@functools.cache
def _fonts() -> dict[str, Set[int]]:
    installed = set(font_manager.get_font_names())
    return {
        name: font_manager.get_font(font_manager.findfont(name)).get_charmap().keys()
        for name in _FAMILIES
        if name in installed
    }
