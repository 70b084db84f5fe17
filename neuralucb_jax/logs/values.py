"""What one value of a record means. Files, data frames and dicts all pass through here, so they agree."""

import contextlib
import datetime
import hashlib
import json
import math
import numbers
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.words import NO_ENTRY, TO_PLAIN, TRUTHS, WRITTEN_WITH, fold, seconds_in

_DECIMAL = re.compile(r"([+-]?)(?=\.?\d)(\d*)(?:\.(\d*))?(?:e([+-]?\d{1,3}))?", re.ASCII)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([ t]\d\d:[\d:.]+(z|[+-][\d:]+)?)?|\d\d:\d\d:\d\d(\.\d+)?", re.ASCII)
_BOOLEANS = {"false": "0", "true": "1"}
_ENTRY = re.compile(r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,;|]+))""")
_PATTERNS = {mark: re.compile(pattern) for mark, pattern in WRITTEN_WITH.items()}


def is_absent(value: Any) -> bool:
    """Recognises None, NaN, and the missing values of NumPy and pandas."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def as_scalar(value: Any) -> str | int | float | None:
    """Returns a category's value as JSON can hold it."""
    if type(value) in (str, int, bool):
        return value
    if is_absent(value):
        return None
    if isinstance(value, list | tuple | dict | set) or getattr(value, "ndim", 0) > 0:
        raise ValueError("is not a single value")
    if isinstance(value, str):
        return str.__str__(value)  # an enum's own `str` would give its name
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, float) and math.isfinite(value) else str(value)


def key_of(value: str | int | float | None, missing: Collection[str] = ()) -> str:
    """Returns a key that equal values share, such as 17, 17.0 and "17", or "DE" and " de". A missing one gets ""."""
    if value is None or (text := fold(str(value))) in missing:
        return ""
    if not (match := _DECIMAL.fullmatch(text := _BOOLEANS.get(text, text))):
        return _moment(text) if _MOMENT.fullmatch(text) else text
    sign, whole, fraction, exponent = match.groups("")
    digits = (whole + fraction).lstrip("0")
    kept = digits.rstrip("0")
    power = int(exponent or 0) - len(fraction) + len(digits) - len(kept)
    if power < 0 and _is_widened_float32(text, len(kept)):
        return key_of(str(np.float32(float(text))))
    return f"{sign.strip('+')}{kept}e{power}" if kept else "0"


def _is_widened_float32(text: str, num_digits: int) -> bool:
    """Recognises 1.100000023841858, which stands for 1.1. A float32 needs at most 9 digits, and a float64 17."""
    return 9 < num_digits <= 17 and abs(number := float(text)) < 2**24 and float(np.float32(number)) == number


def _moment(text: str) -> str:
    """Spells a date or a time in one way, since pandas, Arrow and a CSV file each have their own. Zones become UTC."""
    with contextlib.suppress(ValueError, OverflowError):
        if text[2] == ":":
            return datetime.time.fromisoformat(text.upper()).isoformat()
        moment = datetime.datetime.fromisoformat(text.upper())
        if moment.tzinfo:
            moment = moment.astimezone(datetime.UTC).replace(tzinfo=None)
        return moment.isoformat()
    return text


def digest_of(key: str) -> int:
    """Returns a 64-bit hash of a key that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest(), "little")


def salted(digest: int, salt: str) -> int:
    """Returns what a saved policy holds in place of a key. Without the salt, it cannot be matched with another's."""
    return int.from_bytes(
        hashlib.blake2b(salt.encode() + digest.to_bytes(8, "little"), digest_size=8).digest(), "little"
    )


def hashed(hashes: np.ndarray, *columns: Any) -> np.ndarray:
    """Mixes columns of numbers or of digests into the `hashes`, in place."""
    for start in range(0, len(hashes), size := sizes.ROWS_HASHED):
        rows = slice(start, start + size)
        for part in (column[rows] for column in columns):
            hashes[rows] = mixed(
                hashes[rows] ^ (part if part.dtype == np.uint64 else (part.astype(float) + 0.0).view(np.uint64))
            )
    return hashes


def mixed(x: np.ndarray) -> np.ndarray:
    """Applies the finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def as_number(value: Any, missing: Collection[str] = (), mark: str = ".") -> float | None:
    """Reads a number, which may be given as text. If the text is valid with either decimal mark, `mark` is used."""
    if isinstance(value, str):
        if (text := fold(value)) in missing:
            return None
        text = TRUTHS.get(text, text)
        if fitting := [each for each in (mark, *".,") if _PATTERNS[each].fullmatch(text)]:
            value = text.translate(str.maketrans(TO_PLAIN[fitting[0]]))
        elif (value := seconds_in(text)) is None:
            raise ValueError("is not a number")
    elif is_absent(value):
        return None
    elif isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    try:
        number = float(value if not getattr(value, "ndim", 0) else None)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError("is not a number") from None
    except OverflowError:
        number = math.inf
    if abs(number) > limits.MAX_NUMBER:
        raise ValueError("is too large to compute with")
    return None if number != number or str(number).removesuffix(".0") in missing else number


def as_vector(value: Any, missing: Collection[str] = ()) -> np.ndarray | None:
    """Reads a list of numbers, which may be given as text such as "[0.5, 2]". A missing entry is NaN."""
    if isinstance(value, str):
        inner = value.strip("[] \t\r\n")
        value = None if fold(inner) in missing else re.sub(NO_ENTRY, "nan", inner).replace(",", " ").split()
    if is_absent(value):
        return None
    try:
        vector = np.asarray(value, float)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("is not a list of numbers") from None
    if vector.ndim != 1:
        raise ValueError("is not a list of numbers")
    if (np.abs(vector) > limits.MAX_NUMBER).any():
        raise ValueError("is too large to compute with")
    return vector.astype(np.float32) if vector.size else None


def as_entries(value: Any, missing: Collection[str] = ()) -> list[str | int | float] | None:
    """Reads a list of single values, which may be given as text such as "['a', 'b']" or "a|b"."""
    if is_absent(value) or (isinstance(value, str) and fold(value) in missing):
        return None
    if isinstance(value, str):
        text = value.strip()
        inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}", "()") else text
        value = [_unquoted(*groups) for groups in _ENTRY.findall(inner) if "".join(groups).strip()]
    elif isinstance(value, dict):
        raise ValueError("is not a list")
    entries = map(as_scalar, value if isinstance(value, list | tuple | set) or np.ndim(value) else [value])
    return [entry for entry in entries if entry is not None]


def _unquoted(double: str, single: str, bare: str) -> str:
    return json.loads(f'"{double}"', strict=False) if "\\" in double else double or single or bare.strip()
