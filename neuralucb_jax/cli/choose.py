"""`neuralucb choose`, which applies a policy to a file of records."""

import csv
import functools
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
from neuralucb_jax.logs.encoder import column_for
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.batches import Batch, batches_in
from neuralucb_jax.policy.budget import with_budget
from neuralucb_jax.policy.choosing import check_slate, choose_all, figures_of
from neuralucb_jax.policy.scoring import scores_of
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.tables.words import counted, escaped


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
    check_slate(
        snapshot,
        top,
        top if snapshot.arms.encoder and (available or snapshot.roles.get("available")) else len(snapshot.arms.names),
    )
    encoder, count = snapshot.encoder, snapshot.num_choices
    blanks: list[int] = []
    # The rows wait in a file, so that a bad record leaves stdout empty.
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as rows,
        batches_in(records, snapshot, available, encoding, top) as (source, batches),
    ):
        writer = csv.writer(rows, lineterminator="\n")
        for batch in batches:
            columns = batch.columns
            gaps = [columns.gaps(column_for(field.name, columns.names)) for field in encoder.fields]
            blanks += columns.table.rows[2 * np.sum(gaps, axis=0) > len(gaps)].tolist() if gaps else []
            shown = dict(_choices(snapshot, count, batch, top))
            shown |= _explanations(snapshot, batch) if explain else {}
            writer.writerows([list(shown)] * (count == snapshot.num_choices) + list(zip(*shown.values(), strict=True)))
            count += top * len(columns)
        if source.notes:
            say(f"In the records: {'; '.join(dict.fromkeys(source.notes))}.")
        if blanks:  # such as a row of totals. Leaving it out would shift the later choices against their records
            count_of = counted(len(blanks), "record")
            say(f"Most fields are empty in {count_of}, from {source.place(blanks[0])} on. Each has a choice too.")
        rows.seek(0)
        sys.stdout.flush()
        shutil.copyfileobj(rows.buffer, sys.stdout.buffer)  # type: ignore[type-var, misc]


def _choices(snapshot: Snapshot, count: int, batch: Batch, top: int) -> Iterator[Any]:
    """Yields the columns. A later choice's propensity is conditional on the earlier ones."""
    requests, spelled = batch.requests._replace(masks=batch.requests.masks.copy()), functools.cache(escaped)
    for index in range(top):
        slots, propensities = choose_all(snapshot, count + index * len(batch.columns), requests)
        requests.masks[np.arange(len(slots)), slots] = False
        yield "arm" + f"_{index + 1}" * bool(index), map(spelled, map(str, batch.chosen(slots)))
        yield "propensity" + f"_{index + 1}" * bool(index), map(str, propensities.astype("f"))


def _explanations(snapshot: Snapshot, batch: Batch) -> dict[str, Any]:
    """Has columns for the policy's own arms. They are empty where a request describes its offer, and lacks the arm."""
    figures, columns = figures_of(scores := scores_of(snapshot, batch.requests)), {}
    for place, arm in enumerate(snapshot.arms.names.values()):
        slots = np.arange(len(scores.arms)), np.argmax(scores.arms == place, axis=1)
        for kind, x in figures.items():
            columns[f"{kind}_{arm}"] = np.where(scores.arms[slots] == place, x[slots].astype("f").astype(str), "")
    return columns
