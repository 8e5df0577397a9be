"""From a score's lyrics to phonemes.

`spell_lyrics` sees the whole score, and rewrites each lyric as kana or phonemes. After that,
`lyric_phonemes` reads any note alone.
"""

from ampkit.singing.score.lyrics.arpabet import is_arpabet
from ampkit.singing.score.lyrics.kana import kana_table, lyric_phonemes, stray_marks
from ampkit.singing.score.lyrics.romaji import is_japanese
from ampkit.singing.score.lyrics.spelling import spell_lyrics
from ampkit.singing.score.lyrics.tables import Table, fit_table, read_table

__all__ = [
    "Table",
    "fit_table",
    "is_arpabet",
    "is_japanese",
    "kana_table",
    "lyric_phonemes",
    "read_table",
    "spell_lyrics",
    "stray_marks",
]
