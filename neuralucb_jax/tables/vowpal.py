"""Opens the logs of Vowpal Wabbit: the text of `--cb` and `--cb_adf`, and DSJSON.

A feature's column is called "namespace.name", and an action's own "action.namespace.name". `name=value` is a category.
`name:2.5` is a number, which is 0 where it is absent. Bare words are tags, in a column "tags" of their namespace.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from neuralucb_jax.tables.json_lines import Numbered, objects_in, spooled
from neuralucb_jax.tables.source import Batch, Source
from neuralucb_jax.tables.text import Text
from neuralucb_jax.tables.words import counted

ACTION, COST, PROBABILITY, OFFERED = "_label_action", "_label_cost", "_label_probability", "_available"
_OWN = "action."
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LABEL = re.compile(rf"([^\s:|]+):({_NUMBER}):({_NUMBER})")
_START = re.compile(rf"\s*(shared\s*|(\d+\s+)*{_LABEL.pattern}(\s[^|]*)?|(\d+\s+)+)?\|")


def is_text(lines: Sequence[str]) -> bool:
    """Recognises the text format by a file's first lines. A table that is separated by bars starts with names."""
    if not lines or not _START.match(lines[0]):
        return False
    return bool(re.search("[=:]|^shared ", lines[0])) or any(_LABEL.match(line) for line in lines)


def is_json(lines: Sequence[str]) -> bool:
    """Tells DSJSON from other JSON Lines."""
    return any('"_multi"' in line and (f'"{COST}"' in line or '"c"' in line) for line in lines)


def open_text(text: Text) -> Source:
    """Opens the text format. In that of `--cb_adf`, a round has a line for each action, and ends with a blank one."""
    head = text.head.strip().splitlines()
    unlabelled = [line for line in head if line.strip() and not _LABEL.search(line.partition("|")[0])]
    has_blocks = any(line.startswith("shared") for line in head) or (unlabelled and not all(map(str.strip, head)))
    blocks = (
        list(lines) for is_filled, lines in itertools.groupby(text.lines(), lambda pair: bool(pair[1])) if is_filled
    )
    if has_blocks:
        return _source(((lines[0][0], _from_block(lines)) for lines in blocks), text)
    return _source(((row, _from_line(row, line)) for row, line in text.lines() if line), text)


def open_json(text: Text) -> Source:
    """Opens DSJSON. Events that were never shown, and rewards that lack their decision, are skipped with a note."""
    skipped = [0]

    def records() -> Iterator[Numbered]:
        for row, event in objects_in(text):
            if "_outcomes" in event:
                raise ValueError(f"row {row} is of Vowpal Wabbit's format for slates or slots, which is not read.")
            if event.get("_skipLearn") or ("RewardValue" in event and "c" not in event):
                skipped[0] += 1
                continue
            try:
                yield row, _from_event(event)
            except (KeyError, IndexError, TypeError, AttributeError) as error:
                raise ValueError(f"row {row} is no decision in DSJSON ({error!r}). Mend or delete it.") from None

    source = _source(records(), text)
    source.notes.extend([f"skipped {counted(skipped[0], 'event')} without a decision to learn from"] * bool(skipped[0]))
    return source


def _source(records: Iterable[Numbered], text: Text) -> Source:
    source = spooled(records, text.is_limited)
    schema = next(source.read()).data.schema
    features = [
        field for field in schema if field.name not in (ACTION, COST, PROBABILITY, OFFERED, "Timestamp", "EventId")
    ]
    numbers = {field.name for field in features if pa.types.is_floating(field.type) or pa.types.is_integer(field.type)}

    def read() -> Iterator[Batch]:
        for data, rows in source.read():
            columns = [data[name].fill_null(0) if name in numbers else data[name] for name in source.names]
            yield Batch(pa.table(columns, source.names), rows)

    roles = {"action": ACTION, "reward": COST, "propensity": PROBABILITY, "available": OFFERED}
    options: dict[str, Any] = {role: name for role, name in roles.items() if name in source.names}
    options |= {
        "minimize": True,
        "absent_number": 0,
        "arm_features": [name for name in source.names if name.startswith(_OWN)],
    }
    options["categorical"] = [field.name for field in features if field.type == pa.string()]
    return dataclasses.replace(source, read=read, options=options)


def _from_line(row: int, line: str) -> dict[str, Any]:
    words, features = _parsed(row, line)
    offered = [
        label[1] if (label := _LABEL.fullmatch(word)) else word for word in words if word.isdigit() or ":" in word
    ]
    labels = [label for word in words if (label := _LABEL.fullmatch(word))]
    record = features | ({OFFERED: offered} if len(offered) > len(labels) else {})
    return record | _feedback(row, [(label[1], label) for label in labels])


def _from_block(lines: list[tuple[int, str]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    names: list[str] = []
    played = []
    for row, line in lines:
        words, features = _parsed(row, line)
        if words[:1] == ["shared"]:
            record |= features
            continue
        tag = next((word.lstrip("'") for word in words if ":" not in word and not word.isdigit()), None)
        names.append(tag or _name_of(features) or str(len(names)))
        if labels := [(names[-1], label) for word in words if (label := _LABEL.fullmatch(word))]:
            played += labels
            record |= _described(features)
    return record | {OFFERED: names} | _feedback(lines[0][0], played)


def _from_event(event: dict[str, Any]) -> dict[str, Any]:
    context = event.get("c", event)
    actions = list(map(_json_features, context["_multi"]))
    each = enumerate(zip(context["_multi"], actions, strict=True))
    names = [str(action.get("_tag") or _name_of(features) or index) for index, (action, features) in each]
    record = _json_features(context) | {name: event[name] for name in ("Timestamp", "EventId") if name in event}
    record[OFFERED] = [names[place - 1] for place in sorted(event["a"])] if "a" in event else names
    if COST not in event:
        return record
    played = event["_labelIndex"] if "_labelIndex" in event else event["_label_Action"] - 1
    label = {ACTION: names[played], COST: event[COST], PROBABILITY: event[PROBABILITY]}
    return record | _described(actions[played]) | label


def _parsed(row: int, line: str) -> tuple[list[str], dict[str, Any]]:
    """Returns the words before the first bar, and the features."""
    start, *spaces = line.split("|")
    if not spaces or any(":" in word and not _LABEL.fullmatch(word) for word in start.split()):
        raise ValueError(f"row {row} is not of the form action:cost:probability | features.")
    features: dict[str, Any] = {}
    for space in spaces:
        prefix, *words = space.split() if space[:1].strip() else ["", *space.split()]
        prefix = prefix and prefix.partition(":")[0] + "."
        for word in words:
            name, mark, value = re.split("([:=])", word, maxsplit=1) if re.search(".[:=]", word) else (word, "", "")
            if (weighted := re.fullmatch(rf"(.+):({_NUMBER})", word)) is not None:
                features[prefix + weighted[1]] = features.get(prefix + weighted[1], 0) + float(weighted[2])
            elif mark and name != "tags" and prefix + name not in features:
                features[prefix + name] = value
            else:
                features.setdefault(prefix + "tags", []).append(word)
    return start.split(), features


def _json_features(node: Any, prefix: str = "") -> dict[str, Any]:
    """Flattens namespaces, which may be lists of objects. Keys that start with "_" are no features, but for "_text"."""
    features: dict[str, Any] = {}
    for key, value in node.items():
        parts = [value] if isinstance(value, dict) else value if isinstance(value, list) else []
        if key.startswith("_") and key != "_text":
            continue
        if parts and all(isinstance(part, dict) for part in parts):
            features |= {name: x for part in parts for name, x in _json_features(part, f"{prefix}{key}.").items()}
        else:
            features[prefix + key] = value
    return features


def _name_of(features: dict[str, Any]) -> str:
    """Names an action by its one feature, by its id, or by all its features."""
    texts = {name: " ".join(map(str, x)) if isinstance(x, list) else x for name, x in features.items()}
    for name, value in texts.items():
        if isinstance(value, str) and (len(texts) == 1 or name.rpartition(".")[2].lower() == "id"):
            return value
    return " ".join(f"{name.rpartition('.')[2]}={value}" for name, value in texts.items())


def _described(features: dict[str, Any]) -> dict[str, Any]:
    """Returns the played action's columns. One feature that is no number is only its name."""
    is_name = len(features) == 1 and all(
        isinstance(x, str) or (isinstance(x, list) and len(x) == 1) for x in features.values()
    )
    return {} if is_name else {_OWN + name: value for name, value in features.items()}


def _feedback(row: int, played: list[tuple[str, re.Match[str]]]) -> dict[str, Any]:
    if len(played) > 1:
        raise ValueError(f"row {row} has {len(played)} actions with a cost, but a round has one.")
    return {
        k: x
        for name, label in played
        for k, x in ((ACTION, name), (COST, float(label[2])), (PROBABILITY, float(label[3])))
    }
