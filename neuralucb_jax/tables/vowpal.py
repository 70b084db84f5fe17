"""Makes a table of Vowpal Wabbit's rounds.

A feature's column is called "namespace.name", and an action's own "action.namespace.name". `name=value` is a category,
and `name:2.5` a number, which is 0 where it is absent. A name that never has another value than 1 is one of the "tags".
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.json_lines import Numbered
from neuralucb_jax.tables.source import Batch, Source
from neuralucb_jax.tables.vowpal_grammar import Example, Round
from neuralucb_jax.tables.words import SAMPLING_WEIGHT, counted, fold

ACTION, COST, PROBABILITY, OFFERED = "_label_action", "_label_cost", "_label_probability", "_available"
_OWN = "action."


class Reader:
    """Reads the files of one table. If it learns what a name is only after it has used it, it `is_stale`.

    A saved policy's `fields`, with their kinds, and its folded `arms` decide in place of the files.
    """

    def __init__(self, fields: Mapping[str, str], arms: Collection[str], keeps_requests: bool) -> None:
        self._fields, self._arms, self._keeps_requests = fields, arms, keeps_requests
        self._kinds, self._used = dict(fields), bytearray(2**22)  # by its hash, whether a name has been no number
        self._names: dict[frozenset[Any], str] = {}
        self._namers: list[Callable[[Example], str]] = []
        self.is_stale, self.is_used, self._describes, self.skipped = False, False, False, 0

    def records(self, rounds: Iterator[Round]) -> Iterator[Numbered]:
        """Yields a record for each round that has a label, and for requests if they are kept."""
        self.is_used, first = True, list(itertools.islice(rounds, limits.SAMPLE_ROWS))
        if not self._namers and (offers := [_untagged(actions) for _, _, actions, _ in first if actions]):
            self._choose_names(offers)
        for row, shared, actions, others in itertools.chain(first, rounds):
            labels = [(i, x) for i, line in enumerate([*actions, shared]) if line for x in line.labels]
            if len(labels) > 1:
                raise ValueError(f"row {row} has {len(labels)} actions with a cost, but a round has one.")
            if shared is None or not (labels or self._keeps_requests):
                self.skipped += 1
                continue
            record = self._columns(shared) | others
            record.update(zip((ACTION, COST, PROBABILITY), labels[0][1] if labels else (), strict=False))
            names = _named(_untagged(actions), self._namers) or shared.words
            record |= {OFFERED: list(names)} if len(names) > len(labels) or actions else {}
            if self._describes:
                own = [self._columns(line, _OWN) for line in actions]
                zeros = {name: 0 for name, kind in self._kinds.items() if kind == "Number" and name.startswith(_OWN)}
                names = [f"{x} {i}" if x in names[:i] else x for i, x in enumerate(names)]
                record[OFFERED] = {name: zeros | each for name, each in zip(names, own, strict=True)}
            for played in (index for index, _ in labels if actions):
                is_plain = self._describes or _is_name(actions[played])
                record |= {ACTION: names[played]} | ({} if is_plain else self._columns(actions[played], _OWN))
            yield row, record

    def finished(self, source: Source) -> Source:
        """Gives the table of the records what absent values stand for, and the options of a log."""
        schema = next(source.read()).data.schema
        fills = {x.name: 0 for x in schema if self._kinds.get(x.name) == "Number" and x.type != pa.string()}
        fills[SAMPLING_WEIGHT] = 1

        def read() -> Iterator[Batch]:
            for data, rows in source.read():
                columns = [data[name].fill_null(fills[name]) if name in fills else data[name] for name in source.names]
                yield Batch(pa.table(columns, source.names), rows)

        roles = {"action": ACTION, "reward": COST, "propensity": PROBABILITY, "available": OFFERED}
        options: dict[str, Any] = {x: y for x, y in (roles | {"weight": SAMPLING_WEIGHT}).items() if y in source.names}
        options["arm_features"] = [name for name in source.names if name.startswith(_OWN)]
        options["categorical"] = [name for name, kind in self._kinds.items() if kind == "Vocabulary"]
        source.notes.extend([f"skipped {counted(self.skipped, 'event')} without a decision"] * bool(self.skipped))
        return dataclasses.replace(source, read=read, options=options | {"minimize": True, "absent_number": 0})

    def _choose_names(self, offers: list[list[Example]]) -> None:
        """Names the actions by their tags, unless those never recur, and else by their features that do not vary."""
        lines = [line for offer in offers for line in offer]
        tags = [line.tag for line in lines if line.tag]
        do_recur = len(tags) < limits.MANY_VALUES or len(set(tags)) < len(tags)
        by_tag: Any = [lambda line: line.tag] if tags and do_recur else []
        count = max(len({name for x in offers for name in _named(x, [*by_tag, _text_name])}), *map(len, offers))
        varies = len({_key(line) for line in lines}) - count > limits.VARYING_SHARE * len(lines)
        ways = [[*by_tag, _text_name]] * varies + [[*by_tag, self._full_name], [self._full_name], [_text_name]]
        self._namers = max(ways, key=lambda way: any(fold(x) in self._arms for y in offers for x in _named(y, way)))
        has_fields = any(name.startswith(_OWN) for name in self._fields)
        self._describes = _text_name in self._namers or (self._keeps_requests and has_fields)
        self._describes &= has_fields or not self._fields

    def _full_name(self, line: Example) -> str:
        return self._names.get(key := _key(line)) or self._names.setdefault(key, _name_of(line.features))

    def _columns(self, line: Example, own: str = "") -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix, word, value in line.features:
            column, tags = own + prefix + word.removeprefix(":"), own + prefix + "tags"
            is_number = value != 1 or line.is_typed or self._kinds.get(column) == "Number"
            if isinstance(value, int | float) and (is_number or (word[0] == ":" and value is not True)):
                self._learn(column := column + ".value" * (column == tags), "Number")
                found[column] = found.get(column, 0) + value
                continue
            self._used[hash(column) % len(self._used)] = 1
            if not line.is_typed and "=" in word[1:]:
                name, value = word.split("=", 1)
                column = own + prefix + name
            if word == "_text" and column not in self._fields:
                found.setdefault(tags, []).extend(str(value).split())
            elif isinstance(value, list) or word == "_text":
                found[column] = value
            elif isinstance(value, str) and column != tags and (column not in found or self._learn(column, "Bag")):
                is_list, known = self._kinds.setdefault(column, "Vocabulary") == "Bag", found.get(column, [])
                found[column] = sorted([*known, value]) if is_list and isinstance(known, list) else value
            else:
                found.setdefault(tags, []).append(f"{word}={value}" if line.is_typed else word)
        return found

    def _learn(self, column: str, kind: str) -> bool:
        """Notes a column's kind, and says whether it has that kind. A saved field keeps its own."""
        if column not in self._fields and self._kinds.get(column) not in (kind, "Bag"):
            self.is_stale |= self._describes or column in self._kinds or self._used[hash(column) % len(self._used)] > 0
            self._kinds[column] = kind
        return self._kinds[column] == kind


def _untagged(actions: list[Example]) -> list[Example]:
    """Drops the tags, unless each action has its own."""
    is_named = len({line.tag for line in actions} - {""}) == len(actions)
    return actions if is_named else [line._replace(tag="") if line.tag else line for line in actions]


def _named(actions: list[Example], namers: list[Callable[[Example], str]]) -> list[str]:
    return [next(filter(None, (namer(line) for namer in namers)), str(index)) for index, line in enumerate(actions)]


def _key(line: Example) -> frozenset[Any]:
    return frozenset((prefix, name, str(x) if isinstance(x, list) else x) for prefix, name, x in line.features)


def _text_name(line: Example) -> str:
    return _name_of(sorted(x for x in line.features if x[2] is True or isinstance(x[2], str)))


def _is_name(line: Example) -> bool:
    return len(line.features) == 1 and (line.features[0][2] is True or isinstance(line.features[0][2], str))


def _name_of(features: list[tuple[str, str, Any]]) -> str:
    """Names an action by its one feature, by its id, or by all its features."""
    texts: dict[tuple[str, str], Any] = {}
    for prefix, name, value in features:
        if value is True:
            name, value = name.split("=", 1) if "=" in name[1:] else ("tags", name)
        value = " ".join(map(str, value)) if isinstance(value, list) else value
        texts[prefix, name] = f"{texts[prefix, name]} {value}" if (prefix, name) in texts else value
    for (_, name), value in texts.items():
        if isinstance(value, str) and (len(texts) == 1 or name.lower() == "id"):
            return value
    return " ".join(f"{name}={value}" for (_, name), value in texts.items())
