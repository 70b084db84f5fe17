"""The data sets, the machine's name, and results that survive an interruption."""

import argparse
import contextlib
import functools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import neuralucb_jax as nj
from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.machine import num_cores, require

RELEASE = "d5cecf5"  # the commit that regret and speed are compared with
BLOCKS = "7efb6ad"  # an earlier release, which was faster with an exact Z
# Each set's name and version on OpenML, and how many of its rows are used.
OPENML = {
    "shuttle": ("shuttle", 1, None),
    "magic": ("MagicTelescope", 1, None),
    "mushroom": ("mushroom", 1, None),
    "adult": ("adult", 2, None),
    "covertype": ("covertype", 3, 20_000),  # this version appears to be normalised
    "mnist": ("mnist_784", 1, 10_000),
    "letter": ("letter", 1, None),
}


def parser(description):
    """Returns the flags that every benchmark has."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data-dir", type=Path, help="holds shuttle.csv.gz, mnist.npz and so on; by default, OpenML")
    flags.add_argument("--out", type=Path, default=Path("results"), help="where results and progress go")
    return flags


def has_file(name, folder):
    """Says whether the folder of data sets, if there is one, holds this one."""
    return folder is not None and any(folder.glob(f"{name}.*"))


@functools.cache
def dataset(name, folder):
    """Returns a classification task on raw inputs. "digits" comes with scikit-learn."""
    if name == "digits":
        return nj.envs.Classification(*require("sklearn.datasets", "benchmarks").load_digits(return_X_y=True))
    if folder is not None:
        if not (paths := sorted(folder.glob(f"{name}.*"))):
            sys.exit(f"{folder} has no file {name}.*. Add one, or leave out --data-dir to fetch it from OpenML.")
        return nj.envs.from_file(paths[0], "label")
    title, version, rows = OPENML[name]
    fetched = require("sklearn.datasets", "benchmarks").fetch_openml(title, version=version, as_frame=True)
    frame = fetched.data.assign(label=fetched.target)
    with tempfile.TemporaryDirectory() as scratch:
        (frame.sample(rows, random_state=0) if rows else frame).to_csv(Path(scratch) / name, index=False)
        return nj.envs.from_file(Path(scratch) / name, "label")


def machine():
    """Names the hardware and the software."""
    cpu = platform.processor()
    with contextlib.suppress(OSError, TypeError):
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    software = f"Python {platform.python_version()}, JAX {jax.__version__} on {jax.devices()[0].device_kind}"
    return f"{cpu}, {num_cores()} cores, {software}"


def installed(commit, out):
    """Installs a commit of this repository below `out`, and returns the folder to import it from."""
    folder, root = out.resolve() / commit, Path(__file__).parent.parent.resolve()
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", folder
    subprocess.run([*pip, f"git+{root.as_uri()}@{commit}"], check=True)
    return folder


def importing(folder):
    """Returns the environment in which a script that is started with -P imports the library from `folder`."""
    return os.environ | {"PYTHONPATH": str(folder), "OPENBLAS_NUM_THREADS": "1"}


def result_of(process):
    """Waits for a program that prints JSON last."""
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"That measurement failed with the status {process.returncode}.")
    return json.loads(output.splitlines()[-1])


class Results:
    """Computes each named result once, and keeps it in a JSON file. Delete the file to measure again."""

    def __init__(self, path):
        self.path, self.known = path, json.loads(path.read_text()) if path.exists() else {}

    def get(self, name, compute):
        if name not in self.known:
            began = time.perf_counter()
            self.known[name] = np.asarray(compute()).tolist()
            with replacing(self.path) as file:
                file.write(json.dumps(self.known).encode())
            print(f"{name}: {time.perf_counter() - began:.0f} s", file=sys.stderr)
        return np.array(self.known[name])
