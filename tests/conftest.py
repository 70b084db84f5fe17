import gc
import importlib.metadata
import os
import re
import time
from pathlib import Path

import hypothesis
import pytest

# Nearly all of the tests' time is compilation. These settings change the machine code, not the arithmetic.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_opt_preset=FAST_COMPILE"]
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *FLAGS]).strip()
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # for the tests of meshes
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin on the other workers' cores
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # only profilers read those
# The workers, and the programs that tests start, compile many of the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))  # a core for each worker, so that XLA starts no threads that compete
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
gc.set_threshold(100_000)  # tracing makes many small objects and few cycles

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _few_programs_in_memory():
    """Each compiled program takes memory maps, and Linux ends a process that has about 65,000 of them."""
    began, maps = time.monotonic(), Path("/proc/self/maps")
    yield
    if time.monotonic() - began > 1 and maps.exists() and maps.read_bytes().count(b"\n") > 50_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _optimized_if_marked(request):
    import jax

    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("optimized"))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in `tmp_path`, and returns its status, stdout and stderr."""
    from neuralucb_jax import cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "configure_jax", lambda: None)
    monkeypatch.setattr("sys.unraisablehook", None)  # so that the command's own is taken away again

    def run(line):
        monkeypatch.setattr("sys.argv", ["neuralucb", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run `slow` tests, and the cases that `quick` leaves out")


def pytest_collection_modifyitems(config, items):
    """Without --all, `slow` tests do not run, and a `quick` one runs only the cases whose ids the mark matches."""

    def is_left_out(item):
        mark = item.get_closest_marker("quick")
        is_other_case = mark and not any(re.fullmatch(pattern, item.callspec.id) for pattern in mark.args)
        return is_other_case or item.get_closest_marker("slow")

    left_out = [item for item in items if is_left_out(item)]
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not is_left_out(item)]
