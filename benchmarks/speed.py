"""Speed, as ratios measured in one run on the same cores. It uses a GPU or a TPU if JAX has one."""

import json
import os
import subprocess
import sys

import numpy as np

from benchmarks import common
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


def best_in_turn(processes, repeats=10):
    """Has processes that measure on request take turns, so that a slow spell of the machine falls on all of them."""

    def ask(process):
        process.stdin.write("\n")
        return json.loads(process.stdout.readline())

    turns = [[ask(process) for process in processes] for _ in range(1 + repeats)]
    for process in processes:
        process.communicate()
    return [min(results, key=lambda result: result["round"]) for results in zip(*turns[1:], strict=True)]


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
    parts = ["numpy", "peers", "large", "updates", "contexts", "devices", "growth"]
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
    if "numpy" in options.parts:
        rows.append(row("LinUCB, one seed", single["lin"], "a NumPy loop", single["numpy lin"]))
        rows.append(row("NeuralUCB, one seed", single["neural"], "a NumPy loop", single["numpy neural"]))
    if "peers" in options.parts:
        python, rounds = environment(options.out / "peers", PEER_PACKAGES), options.out / "rounds.npz"
        np.savez(
            rounds,
            **{name: np.array(x, "f" if name == "contexts" else None) for name, x in ours("peer_rounds").items()},
        )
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
        two, one = best_in_turn([start_ours("seeds_on_request", count, count) for count in (2, 1)])
        rows.append(row("NeuralUCB, per seed of 16, two devices", two, "one core", one))
    if "growth" in options.parts:
        growth = ours("growth", cores=1)
        notes.append(
            f"Ten times the {', '.join(growth)} took {', '.join(f'{x:.1f}' for x in growth.values())} times the time."
        )
    print(common.machine(), table(HEADER, rows), *notes, sep="\n\n")


if __name__ == "__main__":
    main()
