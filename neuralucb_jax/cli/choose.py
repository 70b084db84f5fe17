"""`neuralucb choose`, which applies a policy to a file of records."""

import csv
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from neuralucb_jax.cli import flags
from neuralucb_jax.cli.outputs import say
from neuralucb_jax.logs.arms import offers_in
from neuralucb_jax.logs.encoder import column_for
from neuralucb_jax.logs.fields import Bag, Vocabulary
from neuralucb_jax.logs.stream import Stream, with_fields
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.budget import with_budget
from neuralucb_jax.policy.choosing import check_slate, choose_all, figures_of
from neuralucb_jax.policy.scoring import scores_of
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.words import counted, escaped, find, spelling


def choose(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="A file that `fit` or `Policy.save` wrote.")],
    records: Annotated[str, typer.Argument(metavar="RECORDS", help="A file with a row for each request.")],
    top: Annotated[int, typer.Option(min=1, help="Choose so many different arms: arm_2 is the second.")] = 1,
    explain: Annotated[
        bool, typer.Option("--explain", metavar=" ", help="Add each arm's mean, bonus and probability.")
    ] = False,
    available: flags.Available = None,
    budget: flags.Budget = None,
    encoding: flags.Encoding = None,
    seed: flags.OtherSeed = None,
) -> None:
    """Choose an arm for each record, and print CSV with the columns arm and propensity.

    An arm whose name a spreadsheet would run as a formula gets an apostrophe in front, which `fit` takes off again.
    """
    snapshot = storage.load(policy, seed=seed)
    snapshot = snapshot if budget is None else with_budget(snapshot, budget)
    check_slate(snapshot, top, len(snapshot.arms.names))
    encoder, count = snapshot.encoder, snapshot.num_choices
    blanks: list[int] = []
    as_text = [field.name for field in encoder.fields if isinstance(field, Vocabulary | Bag)]
    reading = Reading([field.name for field in encoder.fields], keeps_gaps=True, encoding=encoding)
    # The rows wait in a file, so that a bad record leaves stdout empty.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as rows, open_table(records, reading) as source:
        source, writer = with_fields(source, encoder.fields), csv.writer(rows, lineterminator="\n")
        usual = available or source.options.get("available") or snapshot.roles.get("available")
        offers = (
            find([available], source.names, "option `available`")
            if available
            else spelling([usual or ""], source.names)
        )
        if usual and not offers:
            say(f"The records have no column {usual!r}, so every arm is on offer.")
        for columns in Stream(source, encoder.missing, [*as_text, offers]).parts(encoder.fields, [offers]):
            packed, masks = encoder.encode_all(columns, learns=False)[1], _masks(snapshot, columns, offers, top)
            gaps = [columns.gaps(column_for(field.name, columns.names)) for field in encoder.fields]
            blanks += columns.table.rows[2 * np.sum(gaps, axis=0) > len(gaps)].tolist() if gaps else []
            shown = dict(_choices(snapshot, count, packed, masks, top))
            shown |= _explanations(snapshot, packed, masks) if explain else {}
            writer.writerows([list(shown)] * (count == snapshot.num_choices) + list(zip(*shown.values(), strict=True)))
            count += top * len(columns)
        if source.notes:
            say(f"In the records: {'; '.join(source.notes)}.")
        if blanks:  # such as a row of totals. Leaving it out would shift the later choices against their records
            count_of = counted(len(blanks), "record")
            say(f"Most fields are empty in {count_of}, from {source.place(blanks[0])} on. Each has a choice too.")
        rows.seek(0)
        sys.stdout.flush()
        shutil.copyfileobj(rows.buffer, sys.stdout.buffer)  # type: ignore[type-var, misc]


def _masks(snapshot: Snapshot, columns: Columns, name: str | None, top: int) -> np.ndarray:
    if not name:
        return np.ones((len(columns), len(snapshot.arms.names)), bool)
    offers, codes = offers_in(columns, name, snapshot.arms.names.values())
    if unknown := set().union(*offers) - snapshot.arms.names.keys() - snapshot.arms.dropped:
        say(f"The policy has never seen {counted(len(unknown), 'arm')} under {name!r}, which it cannot choose.")
    masks = snapshot.arms.masks(offers)[codes]
    columns.refuse(name, masks.sum(axis=1) < top, "has too few of the policy's arms", "Write their names as it does.")
    return masks


def _choices(snapshot: Snapshot, count: int, packed: np.ndarray, masks: np.ndarray, top: int) -> Iterator[Any]:
    """Yields the columns. A later choice's propensity is conditional on the earlier ones."""
    names, masks = np.array([escaped(str(name)) for name in snapshot.arms.names.values()], object), masks.copy()
    for index in range(top):
        places, propensities = choose_all(snapshot, count + index * len(packed), packed, masks)
        masks[np.arange(len(masks)), places] = False
        yield "arm" + f"_{index + 1}" * bool(index), names[places]
        yield "propensity" + f"_{index + 1}" * bool(index), map(str, propensities.astype("f"))


def _explanations(snapshot: Snapshot, packed: np.ndarray, masks: np.ndarray) -> dict[str, Any]:
    figures = figures_of(scores_of(snapshot, packed, masks))
    each = enumerate(snapshot.arms.names.values())
    return {f"{kind}_{arm}": map(str, x[:, place].astype("f")) for place, arm in each for kind, x in figures.items()}
