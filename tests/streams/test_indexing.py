"""Whatever picks frames of a stream picks those that it would pick of the array."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_same_bits
from jax import lax

import diskvjp

DATA = np.random.default_rng(0).uniform(-1, 1, (30, 3)).astype(np.float32)


def frames_of(xs):
    return diskvjp.scan_with_disk_residuals(lambda c, x: (c, x), 0.0, xs)[1]


MAPPED = {
    "same": lambda x: x,
    "shorter": lambda x: x[:20],
    "reversed": lambda x: x[::-1],
    "a frame": lambda x: x[3],
    "its shape": lambda x: jnp.ones(x.shape),
}
REFUSED = {
    "product": lambda x: x * 2,
    "sum of two": lambda x: x + x,
    "cast": lambda x: x.astype(np.float16),
    "abs": jnp.abs,
    "gaps": lambda x: jnp.where(x == -999, 0, x),
    "stack": lambda x: jnp.stack([x, x]),
    "numpy": np.nan_to_num,
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_function_mapped_over_a_tree_gets_the_stream(wrap):
    def mapped(xs, frames_of):
        return [frames_of(jax.tree.map(change, {"x": xs})) for change in MAPPED.values()]

    actual = wrap(lambda xs: mapped(xs, frames_of))(diskvjp.stream(DATA))
    assert_same_bits(actual, mapped(jnp.asarray(DATA), lambda xs: xs))


@pytest.mark.parametrize("name", REFUSED)
def test_a_mapped_function_that_needs_the_whole_array_is_refused(name):
    with_path = lambda xs: jax.tree.map_with_path(lambda _, x: REFUSED[name](x), xs)
    for change in (lambda xs: jax.tree.map(REFUSED[name], xs), with_path):
        for wrapped in (change, jax.jit(change)):
            with pytest.raises(TypeError, match=r"whole of a stream|StreamAsLeaf"):
                wrapped([diskvjp.stream(DATA)])


@pytest.mark.parametrize("same", [jnp.asarray, jax.device_put, jax.lax.stop_gradient])
def test_a_mapped_function_of_jaxs_that_changes_nothing_keeps_the_stream(same):
    mapped = jax.tree.map(same, {"x": diskvjp.stream(DATA)})["x"]
    assert mapped.shape == DATA.shape
    np.testing.assert_array_equal(mapped[3], DATA[3])


def test_a_function_mapped_over_two_trees_gets_both_streams():
    first, second = diskvjp.stream(DATA), diskvjp.stream(-DATA)
    assert_close(frames_of(jax.tree.map(lambda _, b: b[:20], first, second)), -DATA[:20])
    with pytest.raises(TypeError, match="add needs the whole of a stream"):
        jax.tree.map(lambda a, b: a + b, first, second)


def test_libraries_still_take_a_stream_apart_and_pass_it_on():
    tree = {"x": diskvjp.stream(DATA)[::2], "rate": jnp.ones(())}
    rejoined = equinox.combine(*equinox.partition(tree, equinox.is_array))
    read = equinox.filter_jit(lambda tree: frames_of(tree["x"]))
    is_stream = lambda node: node is tree["x"]
    jitted = jax.tree.map(jax.jit(lambda x: x), tree, is_leaf=is_stream)
    for each in (rejoined, jitted, jax.device_put(tree), lax.stop_gradient(tree)):
        assert_close(read(each), DATA[::2])


INDICES = {
    "int8": [100, -3, -128],
    "uint8": [200, 255, 0],
    "int16": [100, -3, 32767],
    "int32": [-7, -(2**31), 2**31 - 1],
    "uint32": [5, 2**31 + 5, 2**32 - 1],
    "int64": [-1, 2**32 + 5, 5 - 2**32],
    "uint64": [5, 2**63 + 5, 2**32 + 5],
}


@pytest.mark.parametrize("dtype", INDICES)
@pytest.mark.filterwarnings("ignore:diskvjp.offload found no loop")
@pytest.mark.sampled(4)
def test_an_index_of_any_integer_type_reads_its_frame(dtype):
    data, indices = np.arange(40_000, dtype=np.float32)[:, None], np.array(INDICES[dtype], dtype)
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))

    def picks(x, indices):
        sliced = [lax.dynamic_slice_in_dim(x, i, 2, allow_negative_indices=False) for i in indices]
        return sliced, lax.gather(x, indices[:, None], numbers, (1, 1), mode="clip")

    # JAX 0.10 itself wraps a narrow negative index, so these rows are worked out in Python.
    rows = [min(max(i + len(data) if i < 0 else i, 0), len(data) - 1) for i in INDICES[dtype]]
    starts = [min(max(i, 0), len(data) - 1) for i in INDICES[dtype]]
    with jax.enable_x64(dtype.endswith("64")):
        stream = diskvjp.stream(data)
        assert_same_bits(jax.jit(jax.vmap(lambda i: stream[i]))(indices), data[rows])
        assert_same_bits(stream[indices[0]], data[rows[0]])
        sliced, gathered = diskvjp.offload(picks)(stream, indices)
        assert_same_bits(sliced, [data[min(at, len(data) - 2) :][:2] for at in starts])
        assert_same_bits(gathered, data[starts])


@pytest.mark.parametrize("start", [1, -2, 99])
def test_a_dynamic_slice_is_clamped_as_by_jax(start):
    def pick(data, at):
        return frames_of(data[jax.ds(at, 4), jax.ds(at, 2)])

    expected = jax.jit(pick)(DATA, start)
    assert_same_bits(jax.jit(pick)(diskvjp.stream(DATA), start), expected)
    assert_same_bits(pick(diskvjp.stream(DATA), start), expected)
