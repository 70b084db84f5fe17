"""How names and single cells are spelled."""

import contextlib
import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from neuralucb_jax.tables import limits

MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")
LOG_COLUMNS = {
    "action": ("action", "arm", "item_id"),
    "reward": ("reward", "click", "label"),
    "propensity": ("propensity", "propensity_score", "pscore"),
}
SAMPLING_WEIGHT = "_sampling_weight"  # a column of weights that change means, and add no evidence
NO_ENTRY = "None|null"  # within a list, as Python and JSON write it
TRUTHS = {"false": "0", "true": "1", "no": "0", "yes": "1"}
LETTERS = {"f": "0", "t": "1"}  # Postgres's truth values, in a column that holds nothing else
THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}(e[+-]?\d+)?$"  # where a point may also separate thousands

# These patterns match folded text, and mean the same to Python and to Arrow.
_NUMBER = r"[+\-−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{point}]\d*)?|[{point}]\d+)(?:e[+\-−]?\d+)?"
WRITTEN_WITH = {
    ".": _NUMBER.format(point=".", group=",") + "|[+-]?inf(?:inity)?",
    ",": _NUMBER.format(point=",", group="."),
}
_MONTH = r"(\d\d?|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
DATE = r"[ ,./-]+".join([rf"(\d{{4}}|{_MONTH})", _MONTH, r"\d{1,4}([ t]\d.*)?"])
DURATION = r"(-?\d+) days \+?(\d\d):(\d\d):(\d\d(?:\.\d+)?)"  # as pandas writes one
# The replacements, in this order, that turn a number with each decimal mark into one that `float` and Arrow parse.
TO_PLAIN = {mark: {other: "", " ": "", "'": "", "−": "-", mark: "."} for mark, other in (".,", ",.")}

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\x1a"))
_NUMBERS = re.compile("00+")
_ASCII_WORDS = [
    "0" if c.isdigit() else c.lower() if c.isalpha() or c == "_" else None if c == "\x1a" else " "
    for c in map(chr, range(128))
]
_ID_NAME = re.compile(
    r"(.*[ _.-])?(id|uuid|index)|id[ _.-].*|idx|row|no\.?|#|unnamed: \d+|__index_level_\d+__"
    r"|(user|item|customer|client|account|session|product|movie)(id|[ _.-]no)"
)
# A spreadsheet runs a cell that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*(?!-[\d.]+\Z)(?:\s*[=+\-@＝＋－＠]|[\t\r\n])")


def fold(text: str) -> str:
    """Normalises text for comparison, so that case, spacing and the encoding of an accent do not matter."""
    text = text.replace("\x1a", "") if text.isascii() else unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
    return " ".join(text.casefold().split())


def seconds_in(text: str) -> float | None:
    """Reads folded text that is a duration, or returns None."""
    if not (match := re.fullmatch(DURATION, text, re.ASCII)):
        return None
    days, hours, minutes, seconds = map(float, match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def split_words(text: str) -> list[str]:
    """Returns the folded words of a text, with "0" for any number. Without spaces, each character is one."""
    if text.isascii():  # the same, several times as fast
        return _NUMBERS.sub("0", text.translate(_ASCII_WORDS)).split()
    return re.findall(_WORD, re.sub(r"\d+", "0", fold(text)))


def count_words(text: str) -> int:
    """Counts what stands between spaces, and the characters of scripts that have none."""
    return len(re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text))


def counted(count: int, noun: str) -> str:
    """Returns "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[object], most: int = 20) -> str:
    """Quotes the first few names."""
    names = list(names)
    return ", ".join(map(repr, names[:most])) + ", …" * (len(names) > most)


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Returns a list of names, given one name, several or None."""
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def missing_words(missing: str | Iterable[str] | None) -> frozenset[str]:
    """Returns the folded cells that stand for a missing value. An empty one always does."""
    if missing is None:
        return frozenset(MISSING)
    words = as_names(missing) if isinstance(missing, Iterable) else [missing]
    if not all(isinstance(word, str) for word in words):
        raise ValueError(f'missing must be a list of strings, such as ["NA", "-999"], but it is {missing!r}.')
    return frozenset(["", *map(fold, words)])


def is_named_like_an_id(name: str) -> bool:
    """Recognises "id", "user_id", "userId", "row" and the like."""
    return words_in(name)[-1:] == ["id"] or bool(_ID_NAME.fullmatch(fold(name)))


def words_in(name: str) -> list[str]:
    """Splits "created_at", "createdAt" or "Created At" into its words."""
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name)))


def flattened(record: Mapping[Any, Any], prefix: str = "", whole: Sequence[str] = (), parses: bool = False) -> Any:
    """Gives the fields of nested dicts dotted names, unless named as `whole`. If it `parses`, JSON in text counts."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name, inner = f"{prefix}{key}", object_in(value) if parses else value
        if isinstance(inner, dict) and prefix.count(".") < limits.MAX_DEPTH and not (whole and spelling(whole, [name])):
            flat |= flattened(inner, f"{name}.", whole, parses)
        else:
            flat[name] = value
    return flat


def object_in(value: Any) -> dict[Any, Any] | None:
    """Returns a dict, or the one whose JSON this is. Other text in braces, such as Postgres's {a,b}, gives None."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return dict(value) if isinstance(value, Mapping) else None


def spelling(names: Sequence[str], present: Iterable[str]) -> str | None:
    """Returns the first of `names` that is `present`, as it is spelled there."""
    folded = {fold(name): name for name in present}
    keys = (key for name in names for key in (fold(name), fold(name.replace("_", " "))))
    return next((folded[key] for key in keys if key in folded), None)


def find(names: Sequence[str], present: Iterable[str], role: str) -> str:
    """Does as `spelling` does, but raises if there is no such column."""
    folded = {fold(name): name for name in present}
    if (found := spelling(names, folded.values())) is not None:
        return found
    close = difflib.get_close_matches(fold(names[0]), folded, n=1)
    hint = f"Did you mean {folded[close[0]]!r}?" if close else f"Its columns are {listed(folded.values())}."
    raise ValueError(f"it has no column {' or '.join(map(repr, names))} for the {role}. {hint}")


def find_each(names: str | Iterable[str] | None, present: Sequence[str], option: str) -> list[str]:
    """Finds the columns that an option names."""
    return [find([name], present, f"option `{option}`") for name in as_names(names)]


def escaped(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescaped(text: str) -> str:
    """Undoes `escaped`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
