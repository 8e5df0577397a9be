"""English text as a person would read it aloud. docs/english.md lists the readings."""

import re
from collections.abc import Iterable

from ampkit.speech.text.english import (
    abbreviations,
    amounts,
    codes,
    dates,
    measurements,
    money,
    roman,
    signs,
    times,
)

# Words that are common in English and rare in other languages, which rules out `a`, `in`, `is` and
# `was`.
_COMMON = re.compile(r"they?|and|that|with|you|this|from|had|have|his|she|not|but|what")
# In English prose, the `_COMMON` words make up about a fifth of all words.
_MIN_COMMON_SHARE = 0.06

# Each rule rewrites the whole text in turn, so the more particular ones come first.
_RULES = (
    # Other ways to write spaces and digits become the plain one.
    signs.trademark,
    signs.white_space,
    amounts.foreign_digit,
    amounts.fraction_character,
    # Nothing inside a web address is an abbreviation or an amount.
    codes.email,
    codes.url,
    codes.domain_or_file,
    # The words that tell what kind of number follows them.
    times.bible_verse,
    abbreviations.label_before_number,
    abbreviations.letter_before_number,
    signs.hash_sign,
    dates.month_or_weekday,
    roman.world_war,
    roman.numeral,
    # Numbers with marks inside them.
    dates.iso_date,
    dates.numeric_date,
    dates.short_date,
    codes.phone,
    codes.version,
    codes.savings_plan,
    dates.date_range,
    dates.day_and_month,
    dates.month_and_day,
    times.other_separator,
    times.time_range,
    times.time_with_seconds,
    times.twelve_hour_time,
    times.clock_time,
    times.military_time,
    times.duration,
    # Street addresses, whose letters would pass for units and titles.
    codes.direction_before_street,
    codes.direction_after_house,
    codes.direction_after_street,
    codes.house_number,
    codes.street,
    codes.state,
    codes.zip_code,
    codes.postcode,
    # Money and units.
    amounts.digit_groups,
    amounts.minus,
    signs.tilde,
    signs.comparison,
    money.currency_first,
    money.currency_last,
    money.small_change,
    measurements.minutes_of_arc,
    measurements.height,
    measurements.feet_or_inches,
    dates.decade_or_plural,
    dates.clipped_year,
    measurements.unit_range,
    measurements.scaled_count,
    measurements.loose_degrees,
    measurements.amount_and_unit,
    measurements.rate,
    # Abbreviations, while the numbers beside them are still digits.
    abbreviations.versus,
    abbreviations.after_ordinal,
    abbreviations.title,
    abbreviations.title_before_name,
    abbreviations.saint,
    abbreviations.connective,
    abbreviations.short_form,
    abbreviations.dotted_form,
    abbreviations.et_al,
    measurements.unit_alone,
    abbreviations.dotted_letters,
    abbreviations.initial,
    abbreviations.other_dot,
    # The numbers that are left.
    amounts.e_notation,
    amounts.power,
    amounts.times_or_by,
    amounts.multiple,
    dates.year_span,
    amounts.range_or_score,
    amounts.mixed_number,
    amounts.slashed_numbers,
    amounts.slash_after_decimal,
    times.ratio,
    signs.slash,
    codes.labelled_number,
    codes.model_number,
    dates.year,
    amounts.ordinal,
    amounts.number,
    # The symbols and capitals that are left.
    signs.sign,
    abbreviations.initialism,
)
# A reading can uncover more to read, as in `5Mr.`, so the rules run until nothing changes.
_MOST_PASSES = 5


def looks_english(texts: Iterable[str]) -> bool:
    """Guess whether a corpus is English from its share of common English words."""
    words = [word for text in texts for word in re.findall(r"[^\W\d]+", text.lower())]
    return sum(bool(_COMMON.fullmatch(x)) for x in words) > _MIN_COMMON_SHARE * len(words)


def spell_out(text: str) -> str:
    """Write numbers, abbreviations and symbols as words, and leave the rest as it is.

    Only ASCII letters, spaces, apostrophes and commas are added. A letter that is said by its name
    is a single capital, as in "U S", and a full stop is kept only at the end of a sentence.
    A run of white space becomes one space. Apostrophes and quotation marks must be ASCII.
    """
    for _ in range(_MOST_PASSES):
        written = text
        for rule in _RULES:
            text = rule.apply(text)
        if text == written:
            break
    return text
