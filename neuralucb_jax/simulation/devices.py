"""Spreads groups of runs over every device and core, on every host."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import map_drawing
from neuralucb_jax._core.machine import check_fits, device_memory, num_cores
from neuralucb_jax.agents.scan import Options
from neuralucb_jax.simulation.rollout import Outcome, advance, first_state

_RUNS, _SHARED = PartitionSpec("runs"), PartitionSpec()


def mesh_for(num_runs: int) -> Mesh:
    """Returns a mesh with one axis, and no more devices than runs. With several hosts, each must take part."""
    return Mesh(np.array(jax.devices()[: num_runs if jax.process_count() == 1 else None]), ("runs",))


def group_width(mesh: Mesh, num_runs: int, state_bytes: int) -> int:
    """Returns how many runs one program plays: a multiple of the devices, and as even a split as memory allows.

    It may change the rounding, so it does not depend on the number of cores.
    """
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    budget = sizes.CPU_BATCH_BYTES if on_cpu else int(device_memory() * sizes.STATE_SHARE_OF_MEMORY)
    per_device = -(-num_runs // mesh.size)
    most = max(budget // max(state_bytes, 1), 1)
    if on_cpu and most < sizes.FEWEST_BATCHED:
        return mesh.size
    if on_cpu and mesh.size == 1:  # a wide group is cheaper for each run, but leaves cores without one
        most = min(most, max(sizes.FEWEST_BATCHED, 2 * math.isqrt(num_runs)))
    if on_cpu and per_device > most:  # a short group is padded, and there every member costs its full time
        return mesh.size * min(range(most, most // 2, -1), key=lambda width: -per_device % width)
    num_batches = -(-per_device // most)
    return mesh.size * -(-per_device // num_batches)


def fitting_width(mesh: Mesh, width: int, program: Any) -> int:
    """Returns `width` if the compiled `program` fits the memory, and otherwise a smaller one that should."""
    if (used := program.memory_analysis()) is None:
        return width
    needed, per_device = used.temp_size_in_bytes + used.output_size_in_bytes, width // mesh.size
    is_shared = mesh.devices.flat[0].platform == "cpu"  # its devices have one memory between them
    memory = device_memory() // (len(mesh.local_devices) if is_shared else 1)
    if per_device == 1:
        check_fits(needed, "One run needs {size}", "Use fewer arms or features, or a smaller agent.", 2 * memory)
    budget = int(memory * sizes.PROGRAM_SHARE_OF_MEMORY)
    return width if needed <= budget else mesh.size * max(per_device * budget // needed, 1)


def num_threads(mesh: Mesh, program: Any) -> int:
    """Returns how many groups to play side by side. One device of a CPU runs each on a core of its own."""
    if mesh.size > 1 or mesh.devices.flat[0].platform != "cpu":
        return 1
    used = program.memory_analysis()
    needed = used.temp_size_in_bytes + used.output_size_in_bytes if used else 1
    return min(num_cores(), max(int(device_memory() * sizes.PROGRAM_SHARE_OF_MEMORY) // needed, 1))


def chunk_size(options: Options) -> int:
    """Returns the most rounds that one call plays, which are whole batches."""
    return -(-sizes.ROUNDS_IN_CHUNK // options.batch) * options.batch


def place(mesh: Mesh, tree: Any, by_run: bool) -> Any:
    """Splits arrays along their first axis over the devices, or else gives each device all of them.

    Each host fills its own devices, so nothing is sent or compared. A CPU's devices then share one copy.
    """
    sharding = NamedSharding(mesh, _RUNS if by_run else _SHARED)

    def placed(leaf: Any) -> Array:
        array: Any = np.asarray(jnp.asarray(leaf))  # on a CPU, JAX's own buffer, aligned so that devices can use it
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[(*(index or ()), ...)])

    return _map_plain(placed, tree)


def off_mesh(tree: Any) -> Any:
    """Frees arrays from any mesh of the caller's."""
    return _map_plain(lambda x: np.asarray(x) if isinstance(getattr(x, "sharding", None), NamedSharding) else x, tree)


def _map_plain(move: Callable[[Any], Any], tree: Any) -> Any:
    """Moves each array, and each key's data, since only plain arrays can be sent across hosts."""
    return data_as_keys(jax.tree.map(move, keys_as_data(tree)), tree)


def keys_as_data(tree: Any) -> Any:
    """Replaces each key by its data, which NumPy can hold."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def data_as_keys(tree: Any, like: Any) -> Any:
    """Undoes `keys_as_data`, given the tree as it was."""

    def one(data: Any, like: Any) -> Any:
        is_key = _is_key(like)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), like.dtype))) if is_key else data

    return jax.tree.map(one, tree, like)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def gather(tree: Any) -> Any:
    """Brings arrays that are split by run to this host."""
    return multihost_utils.process_allgather(tree, tiled=True) if jax.process_count() > 1 else jax.device_get(tree)


def _over_runs(mesh: Mesh, function: Any, by_run: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
    def on_device(by_run: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        if len(by_run[0]) > 1:
            return map_drawing(by_run[0], lambda run: function(run, shared), by_run)
        # Without a batch axis, slices stay slices and do not become gathers.
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], by_run), shared))

    return jax.shard_map(on_device, mesh=mesh, in_specs=(_RUNS, _SHARED), out_specs=_RUNS, check_vma=False)(
        by_run, shared
    )


@functools.partial(jax.jit, static_argnames="mesh")
def first_states(mesh: Mesh, keys: Array, agents: Any, env: Any, variables: Any) -> Any:
    """Starts each run."""
    return _over_runs(mesh, lambda run, shared: first_state(*run, *shared), (keys, agents), (env, variables))


@functools.partial(jax.jit, static_argnames=("mesh", "options"), donate_argnames="states")
def play_chunk(
    mesh: Mesh, keys: Array, agents: Any, states: Any, env: Any, start: Any, count: Any, options: Options
) -> tuple[Any, Outcome]:
    """Plays up to a chunk of rounds of each run. Every chunk of every group is this one program."""

    def one(run: tuple[Any, ...], shared: tuple[Any, ...]) -> tuple[Any, Outcome]:
        (key, agent, state), (env, start, count) = run, shared
        return advance(key, agent, env, state, start, count, chunk_size(options), options)

    return _over_runs(mesh, one, (keys, agents, states), (env, start, count))
