"""Words that sort a corpus's clips by something other than their speaker."""

import re

SAMPLE_RATES = ("8000", "16000", "22050", "24000", "32000", "44100", "48000")

_VALIDATION = "validation|valid|val|development|dev|evaluation|eval|testing|test"
# A split's name as a word of a file's name, as in train-clean-100 and metadata_val.
SPLIT = re.compile(rf"(?<![a-z])(?:(?P<train>training|train)|{_VALIDATION})(?![a-z])", re.I)

# This is not all of ISO 639, which has a code for most pairs of letters, and so for most initials.
_LANGUAGE = re.compile(
    r"(all_)?(af|am|ar|az|be|bg|bn|ca|cn|cs|cy|da|de|el|en|eo|es|et|eu|fa|fi|fr|ga|gl|gu|ha|he|hi"
    r"|hr|hu|hy|id|is|it|ja|jp|ka|kk|km|kn|ko|kr|lt|lv|mk|ml|mn|mr|ms|nb|ne|nl|no|pa|pl|pt|ro|ru"
    r"|sk|sl|sq|sr|sv|sw|ta|te|th|tl|tr|uk|ur|uz|vi|yo|zh|zu"
    r"|ara|cmn|deu|eng|fra|hin|ita|jpn|kor|nld|pol|por|rus|spa|tur|vie|yue|zho)"
    r"([-_]([a-z]{2}|latn|cyrl|hans|hant))?"
    r"|arabic|cantonese|chinese|dutch|english|french|german|hindi|italian|japanese|korean"
    r"|mandarin|polish|portuguese|russian|spanish|turkish|vietnamese"
    r"|中文|英文|日文|韩文|粤语|日本語|英語|한국어",
    re.IGNORECASE,
)
_EMOTION = re.compile(
    r"neutral|normal|calm|happy|happiness|joy|joyful|cheerful|amused|excited|sad|sadness|angry"
    r"|anger|fear|fearful|afraid|scared|disgust|disgusted|surprise|surprised|bored|sleepy|serious"
    r"|sleepiness|frustrated|confused|contempt|anxious|sarcastic|whisper|whispering|shouting"
    r"|positive|negative|neu|hap|ang"
    r"|中立|中性|平静|开心|高兴|快乐|难过|伤心|悲伤|生气|愤怒|恐惧|害怕|厌恶|吃惊|惊讶|惊喜"
    r"|通常|喜び|怒り|悲しみ|驚き",
    re.IGNORECASE,
)


def is_language(word: str) -> bool:
    return _LANGUAGE.fullmatch(word) is not None


def is_emotion(word: str) -> bool:
    return _EMOTION.fullmatch(word) is not None


def is_sex(word: str) -> bool:
    return re.fullmatch(r"(fe)?males?|m|f|(wo)?m[ae]n|男|女", word, re.IGNORECASE) is not None


def is_split(word: str) -> bool:
    """Tell whether a name is a split's, such as val, train_set or dev-clean."""
    split = SPLIT.match(word)
    rest = word[split.end() :].lower() if split else ""
    return bool(split and re.fullmatch(r"([-_ ]?(clean|other|set|data|\d))*", rest))


def is_held_out(name: str) -> bool:
    """Tell whether a name has the word for a split that is not for training."""
    split = SPLIT.search(name)
    return bool(split and not split["train"])
