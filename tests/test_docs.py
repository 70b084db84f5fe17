"""The manual's code runs, its links lead somewhere, and the public names stay."""

import dataclasses
import re

import pytest
import typer

import neuralucb_jax as nj
from docs import reference
from neuralucb_jax.cli import catalog
from neuralucb_jax.cli.commands import app
from tests.helpers import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
CODE = {name: re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL) for name, path in PAGES.items()}


@pytest.mark.quick("README.md", "(agents|files|logs|policies|shipping).md")
@pytest.mark.parametrize("name", [name for name in PAGES if CODE[name]])
def test_a_pages_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(CODE[name]), {"__name__": "__main__"})


def test_every_link_leads_to_a_file():
    links = [
        (path, link) for path in PAGES.values() for link in re.findall(r"\]\(([\w./]+)[#)]", path.read_text("utf-8"))
    ]
    assert links and [link for path, link in links if not (path.parent / link).exists()] == []


def test_the_reference_is_what_the_docstrings_say():
    assert PAGES["api.md"].read_text("utf-8") == reference.page(), "Run python -m docs.reference"


def surface():
    """Lists each name, each argument with its place or as a keyword, and each flag."""
    for name, value in reference.public():
        yield name
        arguments = reference.parameters(value)
        star = [*arguments, "*"].index("*")
        for place, argument in enumerate(arguments):
            if place != star:
                yield f"{name} {place if place < star else 'keyword'} {argument}"
    fields = (field.name for field in dataclasses.fields(nj.NeuralUCB.paper(2, 2)))
    yield from (f"nj.NeuralUCB.paper keyword {name}" for name in fields if name != "network")
    yield from (f"neuralucb {flag}" for parameter in typer.main.get_command(app).params for flag in parameter.opts)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"neuralucb {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"neuralucb --agents {name}" for name in catalog.AGENTS)
    yield from (f"neuralucb run {name}" for name in catalog.TASKS)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    lines = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    assert sorted(surface()) == sorted(line for line in lines if not line.startswith("#"))
