"""Parses Vowpal Wabbit's examples by its own grammar: the text of `--cb` and `--cb_adf`, and DSJSON."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from neuralucb_jax.tables.json_lines import objects_in
from neuralucb_jax.tables.text import Text
from neuralucb_jax.tables.words import SAMPLING_WEIGHT

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_IS_NUMBER = re.compile(rf"{_NUMBER}|(?i:[-+]?nan)").fullmatch
_LABEL = re.compile(rf"([^\s:|']+):({_NUMBER}):({_NUMBER})")
_SURE = re.compile(rf"([^|,;]*\s)?[^\s:|',;]+:{_NUMBER}:(0?\.\d+|1\.?0*|[\d.]+[eE]-\d+)(\s[^|]*)?\|")
_START = re.compile(rf"shared(\s[^|]*\||\|.*[=:])|(\d+\s+)*({_LABEL.pattern}(\s[^|]*)?\||('\S*\s*)?\|.*[=:])")
_OTHERS = {"slates": r'slates (shared|action|slot)\b|\{.*"_slot_id"', "cats": r'ca\s[^|]*\||\{.*"_label_ca"'}
_OTHERS |= {"ccb": r'ccb (shared|action|slot)\b|\{.*"_multi".*"_slots"'}


class Example(NamedTuple):
    """The shared part of a round, or one of its actions."""

    features: list[tuple[str, str, Any]]  # each a namespace with a point, a name and a value. A bare name has True
    tag: str = ""
    labels: Sequence[tuple[Any, Any, Any]] = ()  # each an action, its cost and its probability
    words: Sequence[str] = ()  # the actions that it lists, or "shared"
    is_typed: bool = False  # as in JSON, where 1 is a number


Round = tuple[int, Example | None, list[Example], dict[str, Any]]  # its row, its parts if it counts, and more columns


def rounds_in(text: Text, lines: Sequence[str], as_of_0_3: bool) -> Iterator[Round] | None:
    """Recognises a format by the first filled lines. 0.3.0 ignored namespaces' weights, and anonymous numbers."""
    for name in (name for name, pattern in _OTHERS.items() if lines and re.match(pattern, lines[0].strip())):
        raise ValueError(f"it is a log of Vowpal Wabbit's {name}, and only those of --cb and --cb_adf are read.")
    if any(re.match(r'\s*\{.*"_multi"\s*:\s*\[', line) for line in lines):
        return _events(text)
    is_text = lines and "|" in lines[0] and (_START.match(lines[0].strip()) or any(map(_SURE.match, lines)))
    return _lines(text, functools.partial(_example, as_of_0_3=as_of_0_3)) if is_text else None


def _lines(text: Text, parse: Callable[[int, str], Example]) -> Iterator[Round]:
    """In `--cb_adf` a round has a line for each action, at most one of them labelled, and ends with a blank line."""
    head = _blocks(itertools.islice(text.lines(), len(text.head.splitlines())), parse)
    blocks = [[line for _, line in block] for block in head]
    labels = [[(i, label[0]) for i, line in enumerate(block) for label in line.labels] for block in blocks]
    found = {label for each in labels for label in each}
    is_plain = max(map(len, labels)) > 1 or ({i for i, _ in found} == {0} and len({x for _, x in found} - {"0"}) > 1)
    has_shared = any("shared" in line.words for block in blocks for line in block)
    if not has_shared and (is_plain or len(blocks) == 1 or max(map(len, blocks)) == 1):
        yield from ((row, parse(row, line), [], {}) for row, line in text.lines() if line)
        return
    for block in _blocks(text.lines(), parse):
        shared = [feature for _, line in block if "shared" in line.words for feature in line.features]
        yield block[0][0], Example(shared), [line for _, line in block if "shared" not in line.words], {}


def _blocks(lines: Iterator[tuple[int, str]], parse: Any) -> Iterator[list[tuple[int, Example]]]:
    for is_filled, block in itertools.groupby(lines, lambda pair: bool(pair[1])):
        if is_filled:
            yield [(row, parse(row, line)) for row, line in block]


def _example(row: int, line: str, as_of_0_3: bool = False) -> Example:
    start, *spaces = line.split("|")
    words, tag = (start.partition("\t")[2].strip() or start).split(), ""
    is_label = len(words) == 1 and (words[0] == "shared" or _SURE.match(words[0] + "|"))
    if words and (words[-1][0] == "'" or (start[-1].strip() and not is_label)):  # a word that touches the bar
        tag = words.pop().removeprefix("'")
    if not spaces or any(":" in word and not _LABEL.fullmatch(word) for word in words):
        raise ValueError(f"row {row} is not of the form action:cost:probability | features.")
    features: list[tuple[str, str, Any]] = []
    for space in spaces:
        title, *parts = space.split() if space[:1].strip() else ["", *space.split()]
        (title, _, factor), places = title.partition(":"), itertools.count()
        if factor and not _IS_NUMBER(factor):
            raise ValueError(f"row {row} gives the namespace {title!r} the weight {factor!r}, which is no number.")
        prefix, weight = title and title + ".", 1 if as_of_0_3 else float(factor or 1)
        for part in parts:
            name, colon, value = part.rpartition(":")
            if colon and _IS_NUMBER(value) and (name or not as_of_0_3):
                number = float(value) * weight
                features.append((prefix, name or f":{next(places)}", number if number == number else 0.0))
            else:  # `name:text` is another spelling of `name=text`
                features.append((prefix, part.replace(":", "=", bool(name) and "=" not in name), weight == 1 or weight))
    labels = [(x[1], float(x[2]), float(x[3])) for x in map(_LABEL.fullmatch, words) if x]
    return Example(features, tag, labels, [word.partition(":")[0] for word in words])


def _events(text: Text) -> Iterator[Round]:
    for row, event in objects_in(text):
        if "_outcomes" in event:
            raise ValueError(f"row {row} is of Vowpal Wabbit's ccb or slates, which are not read.")
        if event.get("_skipLearn") or event.get("pdrop") == 1 or ("RewardValue" in event and "c" not in event):
            yield row, None, [], {}
            continue
        try:
            context = event if "_multi" in event else event["c"]
            actions = [_object(action) for action in context["_multi"]]
            others: dict[str, Any] = {name: event[name] for name in ("Timestamp", "EventId") if name in event}
            if labels := _labels_in(event):
                played = event["_labelIndex"] if "_labelIndex" in event else int(labels[0][0]) - 1
                actions[range(len(actions)).index(played)] = actions[played]._replace(labels=labels)
            if event is not context and "a" in event:
                actions = [actions[range(1, len(actions) + 1).index(place)] for place in sorted(event["a"])]
            if not 0 <= (dropped := event.get("pdrop") or 0) < 1:
                raise ValueError("pdrop is no probability")
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"row {row} is no decision in DSJSON ({error!r}). Mend or delete it.") from None
        others |= {SAMPLING_WEIGHT: 1 / (1 - dropped)} if dropped else {}
        yield row, _object(context)._replace(labels=()), actions, others


def _object(node: dict[str, Any]) -> Example:
    return Example(list(_features_in(node, "")), str(node.get("_tag", "")), _labels_in(node), is_typed=True)


def _labels_in(node: dict[str, Any]) -> Sequence[tuple[Any, Any, Any]]:
    if isinstance(label := node.get("_label") or {}, str):
        return _example(0, label + " |").labels
    parts = {key[7:].lower(): x for key, x in node.items() if key.startswith("_label_")}
    parts |= {key.lower(): x for key, x in label.items()}
    return [(parts.get("action"), parts.get("cost"), parts.get("probability"))] * bool({"cost", "action"} & {*parts})


def _features_in(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    """Flattens namespaces, which may be lists of objects. Keys that start with "_" are no features, but for "_text"."""
    for key, value in ((key, x) for key, x in node.items() if x is not None and (key[:1] != "_" or key == "_text")):
        parts = value if isinstance(value, list) else [value]
        if parts and all(isinstance(part, dict) for part in parts):
            yield from (feature for part in parts for feature in _features_in(part, f"{prefix}{key}."))
        else:
            yield prefix, key, value
