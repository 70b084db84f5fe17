"""Speed, as ratios measured in one run on the same cores. It uses a GPU or a TPU if JAX has one."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import result_of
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

    for process in (processes := {process for process, _ in turns}):
        process.stdout.readline()  # or the first work would share its core with the others' start
    results = [[ask(*turn) for turn in turns] for _ in range(1 + repeats)]
    for process in processes:
        process.communicate()
    best = [min(rest, key=lambda result: result["round"]) for rest in zip(*results[1:], strict=True)]
    return [
        each | {"compile": max(first["seconds"] - each["seconds"], 0)}
        for first, each in zip(results[0], best, strict=True)
    ]


OLD, OLDER = common.RELEASE, common.BLOCKS
KINDS = "full", "dual", "diagonal", "paper", "kernel", "ucb0", "ntk", "thompson", "ensemble", "blend"
# Each line has our work, its name in `contest`, what it is compared with, and that one's process and name.
CONTESTS = {
    "fastest": [
        ("NeuralUCB, a rollout", "neural rollout", OLD, OLD, "neural rollout"),
        ("`Auto`, a rollout", "auto rollout", OLD, OLD, "auto rollout"),
        ("NeuralUCB, per seed of 16", "neural", OLD, OLD, "neural"),
        ("NeuralUCB, per seed of 16", "neural", "a NumPy loop", "rivals", "numpy neural"),
        ("NeuralUCB, per seed of 16", "neural", "Vowpal Wabbit with `--nn 63`", "rivals", "wabbit neural"),
        ("the same with `discount=0.999`", "discount", "no discount", "new", "neural"),
        ("`Auto`, per seed of 16", "auto", "NeuralUCB", "new", "neural"),
        ("LinUCB, one seed", "linear", OLD, OLD, "linear"),
        ("LinUCB, one seed", "linear", "a NumPy loop", "rivals", "numpy linear"),
        ("LinUCB, one seed", "linear", "Vowpal Wabbit", "rivals", "wabbit linear"),
        ("LinUCB, one seed", "linear", "a bare scan", "new", "bare"),
        ("LinUCB, per seed of 64", "linear seeds", "Numba", "rivals", "numba linear"),
        ("`select` from Python", "select", OLD, OLD, "select"),
        ("`select` from Python", "select", "NumPy", "rivals", "numpy select"),
        ("`select` from Python", "select", "Vowpal Wabbit", "rivals", "wabbit select"),
        ("`select` from Python", "select", "an empty jitted call", "new", "empty"),
        ("the README's loop", "loop", OLD, OLD, "loop"),
        ("`Auto`'s `select` from Python", "auto select", OLD, OLD, "auto select"),
    ],
    "batches": [
        *((f"`Auto`, batches of {size}", f"auto {size}", OLD, OLD, f"auto {size}") for size in (512, 32, 4)),
        ("`Auto`, batches of 40,960", "auto 40960 long", "batches of 4,096", "new", "auto 4096 long"),
        ("`LinUCB.update_batch`, 1,024 × 256", "linear block", "XᵀX and a Cholesky factor", "new", "normal equations"),
    ],
    "exact": [
        *((f"a rollout: {name}", name, OLDER, OLDER, name) for name in ("full", "dual", "paper", "linear")),
        ("a rollout: full Z of 6,207 weights", "large full", "a Sherman–Morrison scan", "new", "sherman morrison"),
    ],
    "kinds": [
        *((f"a rollout: {name}", name, OLD, OLD, name) for name in KINDS),
        *((f"batches of 64: {name}", f"{name} batches", OLD, OLD, f"{name} batches") for name in KINDS),
    ],
    "cores": [
        ("NeuralUCB, per seed of 16, on two cores", "neural", OLD, OLD, "neural"),
        ("`Auto`, per seed of 16, on two cores", "auto", OLD, OLD, "auto"),
    ],
}


def contested(part, rounds, out):
    """Has this version, earlier releases and the fastest peers take turns on the same cores."""
    here, lines = Path(__file__).parent.resolve(), CONTESTS[part]

    @functools.cache
    def process(who):
        """-P keeps this folder off the path, where `coverage.py` would hide a package that Numba imports."""
        command = sys.executable, "-P", here / ("rivals.py" if who == "rivals" else "contest.py"), rounds
        library = common.installed(who, out) if who in (OLD, OLDER) else here.parent
        return start(*command, cores=2 if part == "cores" else 1, PYTHONPATH=str(library), OPENBLAS_NUM_THREADS="1")

    turns = list(dict.fromkeys(turn for _, ours, _, *theirs in lines for turn in (("new", ours), tuple(theirs))))
    times = best_in_turn([(process(who), name) for who, name in turns], 2 if part == "kinds" else 7)
    found = dict(zip(turns, times, strict=True))
    for work, ours, against, who, name in lines:
        compiling = f", which compiles in {found[who, name]['compile']:.1f} s" * (who in (OLD, OLDER))
        yield row(work, found["new", ours], against + compiling, found[who, name], cost=True)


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
    parts = [*CONTESTS, "wide", "peers", "large", "updates", "contexts", "growth"]
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options, rows, notes = flags.parse_args(), [], []
    options.out.mkdir(parents=True, exist_ok=True)
    data = [options.data_dir] if options.data_dir else []

    def ours(name, cores=None):
        return result_of(start(sys.executable, "-m", "benchmarks.timings", name, *data, cores=cores))

    if {*CONTESTS, "peers"} & set(options.parts):
        rounds, arrays = options.out / "rounds.npz", ours("peer_rounds")
        np.savez(rounds, **{name: np.array(x, "f" if name == "contexts" else None) for name, x in arrays.items()})
    for part in (part for part in CONTESTS if part in options.parts):
        rows += contested(part, rounds, options.out)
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
        alike = ours("like_calvera")
        rows.append(row("NeuralUCB, diagonal Z, per seed of 16", alike, "calvera", peer["calvera"]))
        select = {"round": alike["select"], "compile": alike["select compile"]}
        rows.append(row("one `select` from Python", select, "calvera", {"round": peer["calvera"]["select"]}))
    if "large" in options.parts:
        dual = ours("dual")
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
    if "growth" in options.parts:
        growth = ours("growth", cores=1)
        notes.append(
            f"Ten times the {', '.join(growth)} took {', '.join(f'{x:.1f}' for x in growth.values())} times the time."
        )
    print(common.machine(), table(HEADER, rows), *notes, sep="\n\n")


if __name__ == "__main__":
    main()
