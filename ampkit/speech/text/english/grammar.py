"""Guesses at a word's part of speech, from closed word classes and from its ending."""

from ampkit.speech.text.english.tables import words

ARTICLES = words("a an the")
POSSESSIVES = words("my your his her its our their")
PREPOSITIONS = words(
    """about above across after against along among around as at before behind below between beyond
    by despite down during for from in including inside into like near of off on onto out outside
    over past per plus since than through till to toward towards under unlike until up upon versus
    via with within without"""
)
_PRONOUNS = words(
    """i you he she it we they me him us them this that these those who whom whose which what there
    here all any both each either every few many most much neither no none some such several
    everyone everybody everything someone somebody something anyone anybody anything nobody nothing
    another other others"""
)
_CONJUNCTIONS = words(
    """and or but nor so yet if because although though unless whereas while when where why how
    whether once"""
)
_AUXILIARIES = words(
    """am is are was were be been being has have had do does did can could shall should would might
    must will may"""
)
_ADVERBS = words(
    """not also again ago ahead alone already always anyway apart apiece away back earlier else even
    ever finally however instead just last later less maybe meanwhile more never next now often only
    otherwise overnight perhaps please sometimes soon still then therefore thus today together
    tomorrow tonight too twice very well yes yesterday north south east west"""
)
FUNCTION_WORDS = (
    ARTICLES | POSSESSIVES | PREPOSITIONS | _PRONOUNS | _CONJUNCTIONS | _AUXILIARIES | _ADVERBS
)
_ALSO_NAMES = words("i will may north south east west still")
# These open messages and instructions.
_OPENERS = words(
    """add ask bring call come don get give keep let look make meet mr mrs ms put see send take tell
    thank thanks try use"""
)
_IRREGULAR_PLURALS = words(
    """people men women children feet teeth mice geese sheep cattle deer fish staff police personnel
    crew aircraft"""
)
# Verbs that often follow a year, and that end like a plural.
_VERBS = words(
    "arrives begins brings comes departs ends feels goes looks marks means remains says seems"
)
_PAST_TENSES = words("became began bought brought came fell gave got grew made rose sank took went")


def is_determiner(word: str) -> bool:
    """Tell whether a lower-case word opens a noun phrase, as "the" and "Apple's" do."""
    if word.endswith("'s"):
        return word.removesuffix("'s") not in FUNCTION_WORDS
    return word in ARTICLES | POSSESSIVES or word in ("this", "each", "every")


def may_be_noun(word: str) -> bool:
    """Tell whether a word can be a noun, or an adjective before one."""
    is_verb_or_adverb = word in _PAST_TENSES or (len(word) > 5 and word.endswith(("ed", "ly")))
    return word[:1].isalpha() and word.lower() not in FUNCTION_WORDS and not is_verb_or_adverb


def is_plural(word: str) -> bool:
    word = word.lower()
    regular = word.endswith("s") and not word.endswith(("ss", "us", "is")) and word not in _VERBS
    return word in _IRREGULAR_PLURALS or (regular and may_be_noun(word))


def opens_sentence(word: str) -> bool:
    """Tell whether a word can have its capital only because it opens a sentence."""
    lower = word.lower()
    is_common = lower in _OPENERS or (lower in FUNCTION_WORDS and lower not in _ALSO_NAMES)
    return word.istitle() and is_common


def is_name(word: str) -> bool:
    return word[:1].isupper() and word != "I" and not opens_sentence(word)
