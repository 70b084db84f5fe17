"""Speed, as ratios measured in one run on the same cores. It uses a GPU or a TPU if JAX has one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import common
from neuralucb_jax._core.machine import num_cores
from neuralucb_jax._core.text import table

PEER_PACKAGES = [
    ["torch==2.13.0", "lightning", "contextualbandits==0.3.30", "mabwiser==2.7.4"],
    ["--no-deps", "calvera==1.0.2"],
]
RELEASE = "3e33d86"
HEADER = ["work", "µs", "compile, s", "regret", "against", "its µs", "its regret", "ratio"]


def start(*command, cores=None, **environment):
    """Starts a program, on the first `cores` cores where the system can do that."""

    def pin():
        if cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    print("Timing", *command[1:], file=sys.stderr)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen(command, env=os.environ | environment, preexec_fn=pin, **pipes)


def result_of(process):
    """Waits for a program that prints JSON last."""
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"That measurement failed with the status {process.returncode}.")
    return json.loads(output.splitlines()[-1])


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


def against_the_release(rounds, folder):
    """Returns the rows in which this version, the first release and bare JAX take turns on one core."""
    root, script = Path(__file__).parent.parent.resolve(), Path(__file__).with_name("contest.py")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            folder,
            f"git+{root.as_uri()}@{RELEASE}",
        ],
        check=True,
    )
    new, old = (start(sys.executable, script, rounds, cores=1, PYTHONPATH=str(path)) for path in (root, folder))
    both = ["neural", "linear", "select", "loop"]
    turns = [(process, name) for name in both for process in (new, old)]
    turns += [(new, name) for name in ("discount", "auto", "bare", "empty")]
    found = dict(zip(turns, best_in_turn(turns, 5), strict=True))
    labels = ["NeuralUCB, per seed of 16", "LinUCB, one seed", "`select` from Python", "the README's loop"]
    rows = [
        row(
            label,
            found[new, name],
            f"the release, which compiles in {found[old, name]['compile']:.1f} s",
            found[old, name],
            True,
        )
        for label, name in zip(labels, both, strict=True)
    ]
    for label, name, against, other in [
        ("`discount=0.999`", "discount", "none", "neural"),
        ("`Auto`", "auto", "NeuralUCB", "neural"),
        (labels[1], "linear", "a bare scan", "bare"),
        (labels[2], "select", "an empty jitted call", "empty"),
    ]:
        rows.append(row(label, found[new, name], against, found[new, other], cost=True))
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
    parts = ["release", "numpy", "peers", "large", "updates", "contexts", "devices", "growth"]
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options, rows, notes = flags.parse_args(), [], []
    options.out.mkdir(parents=True, exist_ok=True)
    data = [options.data_dir] if options.data_dir else []

    def start_ours(name, devices=1, cores=None):
        command = sys.executable, "-m", "benchmarks.timings", name, *data
        return start(*command, cores=cores, JAX_NUM_CPU_DEVICES=str(devices))

    def ours(*arguments, **keywords):
        return result_of(start_ours(*arguments, **keywords))

    single = ours("single_runs") if {"numpy", "peers"} & set(options.parts) else {}
    if {"release", "peers"} & set(options.parts):
        rounds, arrays = options.out / "rounds.npz", ours("peer_rounds")
        np.savez(rounds, **{name: np.array(x, "f" if name == "contexts" else None) for name, x in arrays.items()})
    if "release" in options.parts:
        rows += against_the_release(rounds, options.out / "release")
    if "numpy" in options.parts:
        rows.append(row("LinUCB, one seed", single["lin"], "a NumPy loop", single["numpy lin"]))
        rows.append(row("NeuralUCB, one seed", single["neural"], "a NumPy loop", single["numpy neural"]))
    if "peers" in options.parts:
        python = environment(options.out / "peers", PEER_PACKAGES)
        peer = {
            name: result_of(start(python, "-m", "benchmarks.peers", name, rounds))
            for name in ("calvera", "contextualbandits", "mabwiser")
        }
        rows += [row("LinUCB, one seed", single["lin"], name, peer[name]) for name in ("contextualbandits", "mabwiser")]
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
