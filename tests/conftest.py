import gc
import importlib.metadata
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Nearly all of the tests' time is compilation. These flags change the machine code, not the arithmetic.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_opt_preset=FAST_COMPILE"]
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *FLAGS]).strip()
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin on the other workers' cores
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers of one run share the programs that they compile
    PROGRAMS = tempfile.TemporaryDirectory()
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": PROGRAMS.name, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}
gc.set_threshold(100_000)  # tracing makes many small objects and few cycles

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _few_programs_in_memory():
    """Each compiled program takes memory maps, and Linux ends a process that has about 65,000 of them."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        import jax

        jax.clear_caches()
        gc.collect()
