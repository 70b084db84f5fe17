"""`neuralucb choose`, which applies a policy to a file of records."""

import csv
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from neuralucb_jax.cli import flags
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.choosing import choose_all
from neuralucb_jax.policy.stream import Stream
from neuralucb_jax.tables.formats import open_table
from neuralucb_jax.tables.words import escaped


def choose(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="A file that `fit` or `Policy.save` wrote.")],
    records: Annotated[str, typer.Argument(metavar="RECORDS", help="A file with a row for each request.")],
    seed: flags.OtherSeed = None,
) -> None:
    """Choose an arm for each record, and print CSV with the columns arm and propensity.

    An arm whose name a spreadsheet would run as a formula gets an apostrophe in front, which `fit` takes off again.
    """
    snapshot = storage.load(policy, seed=seed)
    encoder, count = snapshot.encoder, snapshot.num_choices
    as_text = [field.name for field in encoder.vocabularies]
    # The rows wait in a file, so that a bad record leaves stdout empty.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as rows:
        writer = csv.writer(rows, lineterminator="\n")
        writer.writerow(["arm", "propensity"])
        with open_table(records, [field.name for field in encoder.fields], is_limited=False, keeps_gaps=True) as source:
            for columns in Stream(source, encoder.missing, as_text).parts(encoder.fields):
                arms, propensities = choose_all(snapshot, count, encoder.encode_all(columns, learns=False)[1])
                writer.writerows(zip(map(escaped, map(str, arms)), map(str, propensities), strict=True))
                count += len(columns)
        rows.seek(0)
        sys.stdout.flush()
        shutil.copyfileobj(rows.buffer, sys.stdout.buffer)  # type: ignore[type-var, misc]
