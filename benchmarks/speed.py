"""Speed, as ratios measured in one run on the same cores. It uses a GPU or a TPU if JAX has one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import result_of
from neuralucb_jax._core.machine import num_cores
from neuralucb_jax._core.text import table

PEER_PACKAGES = [
    ["torch==2.13.0", "lightning", "contextualbandits==0.3.30", "mabwiser==2.7.4"],
    ["--no-deps", "calvera==1.0.2"],
]
HEADER = ["work", "µs", "compile, s", "regret", "against", "its µs", "its regret", "ratio"]


def start(*command, cores=None, **environment):
    """Starts a program, on the first `cores` cores where the system can do that."""

    def pin():
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    print("Timing", *command[1:], file=sys.stderr)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen(command, env=os.environ | environment, preexec_fn=pin if cores else None, **pipes)


def best_in_turn(turns, repeats=10):
    """Has processes that measure on request take turns, so that a slow spell of the machine falls on all of them.

    `turns` pairs each process with a request. The first time round, they compile.
    """

    def ask(process, request):
        process.stdin.write(f"{request}\n")
        return json.loads(process.stdout.readline())

    results = [[ask(*turn) for turn in turns] for _ in range(1 + repeats)]
    for process in {process for process, _ in turns}:
        process.communicate()
    best = [min(rest, key=lambda result: result["round"]) for rest in zip(*results[1:], strict=True)]
    return [
        each | {"compile": max(first["seconds"] - each["seconds"], 0)}
        for first, each in zip(results[0], best, strict=True)
    ]


# Each line has our work, its name in `contest`, what it is compared with, and that one's process and name.
CONTESTS = [
    ("NeuralUCB, a rollout", "neural rollout", common.RELEASE, "old", "neural rollout"),
    ("`Auto`, a rollout", "auto rollout", common.RELEASE, "old", "auto rollout"),
    ("NeuralUCB, per seed of 16", "neural", common.RELEASE, "old", "neural"),
    ("NeuralUCB, per seed of 16", "neural", "a NumPy loop", "rivals", "numpy neural"),
    ("NeuralUCB, per seed of 16", "neural", "Vowpal Wabbit with `--nn 100`", "rivals", "wabbit neural"),
    ("the same with `discount=0.999`", "discount", "no discount", "new", "neural"),
    ("`Auto`, per seed of 16", "auto", "NeuralUCB", "new", "neural"),
    ("LinUCB, one seed", "linear", common.RELEASE, "old", "linear"),
    ("LinUCB, one seed", "linear", "a NumPy loop", "rivals", "numpy linear"),
    ("LinUCB, one seed", "linear", "Vowpal Wabbit", "rivals", "wabbit linear"),
    ("LinUCB, one seed", "linear", "a bare scan", "new", "bare"),
    ("LinUCB, per seed of 64", "linear seeds", "Numba", "rivals", "numba linear"),
    ("`select` from Python", "select", common.RELEASE, "old", "select"),
    ("`select` from Python", "select", "NumPy", "rivals", "numpy select"),
    ("`select` from Python", "select", "Vowpal Wabbit", "rivals", "wabbit select"),
    ("`select` from Python", "select", "an empty jitted call", "new", "empty"),
    ("the README's loop", "loop", common.RELEASE, "old", "loop"),
    ("`Auto`'s `select` from Python", "auto select", common.RELEASE, "old", "auto select"),
]


def against_the_fastest(rounds, out):
    """Has this version, the last release and the fastest peers take turns on one core."""
    here, folder = Path(__file__).parent.resolve(), common.installed(common.RELEASE, out)

    def script(name, library):
        """-P keeps this folder off the path, where `coverage.py` would hide a package that Numba imports."""
        command = sys.executable, "-P", here / name, rounds
        return start(*command, cores=1, PYTHONPATH=str(library), OPENBLAS_NUM_THREADS="1")

    processes = {"new": script("contest.py", here.parent), "old": script("contest.py", folder)}
    processes["rivals"] = script("rivals.py", here.parent)
    turns = list(dict.fromkeys(turn for _, ours, _, *theirs in CONTESTS for turn in (("new", ours), tuple(theirs))))
    found = dict(zip(turns, best_in_turn([(processes[who], name) for who, name in turns], 7), strict=True))
    rows = []
    for work, ours, against, who, name in CONTESTS:
        compiling = f", which compiles in {found[who, name]['compile']:.1f} s" * (who == "old")
        rows.append(row(work, found["new", ours], against + compiling, found[who, name], cost=True))
    return rows


def environment(folder, installs):
    """Sets up another library's own environment once, and returns its Python."""
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return python


def row(work, ours, against, theirs, cost=False):
    """A row's ratio says how many times faster we are, or for a `cost`, how many times the other's time we take."""

    def shown(result, field, scale=1, form=",.0f"):
        return format(scale * result[field], form) if field in result else "-"

    ratio = (
        f"{ours['round'] / theirs['round']:.2f}× the time"
        if cost
        else f"{theirs['round'] / ours['round']:,.1f}× faster"
    )
    mine = shown(ours, "round", 1e6, ",.1f"), shown(ours, "compile", form=".1f"), shown(ours, "regret")
    return [work, *mine, against, shown(theirs, "round", 1e6, ",.1f"), shown(theirs, "regret"), ratio]


def main():
    flags = common.parser(__doc__)
    parts = ["fastest", "wide", "peers", "large", "updates", "contexts", "devices", "growth"]
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options, rows, notes = flags.parse_args(), [], []
    options.out.mkdir(parents=True, exist_ok=True)
    data = [options.data_dir] if options.data_dir else []

    def start_ours(name, devices=1, cores=None):
        command = sys.executable, "-m", "benchmarks.timings", name, *data
        return start(*command, cores=cores, JAX_NUM_CPU_DEVICES=str(devices))

    def ours(*arguments, **keywords):
        return result_of(start_ours(*arguments, **keywords))

    if {"fastest", "peers"} & set(options.parts):
        rounds, arrays = options.out / "rounds.npz", ours("peer_rounds")
        np.savez(rounds, **{name: np.array(x, "f" if name == "contexts" else None) for name, x in arrays.items()})
    if "fastest" in options.parts:
        rows = against_the_fastest(rounds, options.out)
    if "wide" in options.parts:
        times = ours("wide", cores=1)
        rows += [
            row(f"`Auto`, {name}", own["Auto"], "NeuralUCB", own["NeuralUCB"], cost=True) for name, own in times.items()
        ]
    if "peers" in options.parts:
        python = environment(options.out / "peers", PEER_PACKAGES)
        peer = {
            name: result_of(start(python, "-m", "benchmarks.peers", name, rounds))
            for name in ("calvera", "contextualbandits", "mabwiser")
        }
        linear = ours("linear")
        rows += [row("LinUCB, one seed", linear, name, peer[name]) for name in ("contextualbandits", "mabwiser")]
        alike = ours("like_calvera", num_cores())
        rows.append(row("NeuralUCB, diagonal Z, per seed of 16", alike, "calvera", peer["calvera"]))
        select = {"round": alike["select"], "compile": alike["select compile"]}
        rows.append(row("one `select` from Python", select, "calvera", {"round": peer["calvera"]["select"]}))
    if "large" in options.parts:
        full, dual = ours("full_z"), ours("dual")
        rows.append(row("full Z, p = 6,207", full, "Sherman–Morrison alone", {"round": full["textbook"]}))
        rows.append(
            row("full Z, p = 6,207", full, "its products at the best rate", {"round": full["floor"]}, cost=True)
        )
        rows.append(row("dual Z, MNIST", dual, "K·T³/3 at the best rate", {"round": dual["floor"]}, cost=True))
        notes.append(f"The dual form on MNIST peaked at {dual['peak'] / 1e9:.1f} GB of host memory.")
    if "updates" in options.parts:
        updates = ours("updates")
        rows.append(row("`vmap(update)`, per state of 8", updates["stacked"], "one state", updates["one"], cost=True))
        rows.append(
            row("donated `update`, buffer of 500,000", updates["large"], "one of 1,000", updates["one"], cost=True)
        )
    if "contexts" in options.parts:
        times = ours("contexts")
        rows.append(row("`select`, 500 `Candidates`", times["candidates"], "the same numbers tiled", times["tiled"]))
        rows.append(row("NeuralUCB, an id of 50,000", times["large"], "one of 500", times["small"], cost=True))
    if "devices" in options.parts:
        two, one = best_in_turn([(start_ours("seeds_on_request", count, count), "") for count in (2, 1)])
        rows.append(row("NeuralUCB, per seed of 16, two devices", two, "one core", one))
    if "growth" in options.parts:
        growth = ours("growth", cores=1)
        notes.append(
            f"Ten times the {', '.join(growth)} took {', '.join(f'{x:.1f}' for x in growth.values())} times the time."
        )
    print(common.machine(), table(HEADER, rows), *notes, sep="\n\n")


if __name__ == "__main__":
    main()
