"""Checkpoints that the real Orbax writes now. Orbax and tensorstore are the judges."""

import collections
import json
import logging

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
from flax import linen, nnx
from flax.training import train_state
from jax_job import assert_holds, like, on_mesh, place, ramp
from orbax.checkpoint import v1

import shardkeep
from shardkeep import DamagedError, LoadReport, UnsupportedError
from support.command import report
from support.stacks import assert_has, truncate, unpack
from support.tools import bytes_read

logging.getLogger("absl").setLevel(logging.ERROR)

Storage = collections.namedtuple("Storage", "use_ocdbt use_zarr3 use_compression")
STORAGES = [Storage(a, b, c) for a in (True, False) for b in (False, True) for c in (True, False)]


def save(path, tree, storage=STORAGES[0], chunk_bytes=None):
    arguments = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**storage._asdict())) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree, save_args=arguments))


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def zarr_in(path, name, **spec):
    """An array of a checkpoint without OCDBT, as tensorstore opens it."""
    spec = {"driver": "zarr", "kvstore": f"file://{path}/{name}", **spec}
    return tensorstore.open(spec).result()


def assert_same_tree(found, right):
    assert jax.tree.structure(found) == jax.tree.structure(right)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
        if hasattr(other, "dtype") and jnp.issubdtype(other.dtype, jax.dtypes.prng_key):
            assert one.dtype == other.dtype
            one, other = jax.random.key_data(one), jax.random.key_data(other)
        assert np.asarray(one).dtype == np.asarray(other).dtype
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_each_way_of_storing_loads_into_another_sharding(storage, path):
    whole = {"large": noise(600, 1000), "small": ramp(4, 8), "deep": noise(4, 6, 8)}
    tree = {name: place(one, on_mesh((4,), "x")) for name, one in whole.items()}
    save(path, tree | {"numbers": [3, -(2**40), 0.1, True], "text": "ü/~"}, storage)
    columns = on_mesh((2, 2), None, "y")
    target = {name: like(one, columns) for name, one in whole.items()}
    loaded = shardkeep.load(path, target | {"numbers": None, "text": ""})
    for name, one in whole.items():
        assert_holds(loaded[name], one, columns)
    assert repr([loaded["numbers"], loaded["text"]]) == repr([[3, -(2**40), 0.1, True], "ü/~"])
    assert report("verify", path)["problems"] == []


@pytest.mark.parametrize("storage", STORAGES[:3:2], ids=str)
def test_every_dtype_comes_back_as_orbax_restores_it(storage, path):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
    dtypes = [*map(np.dtype, names.split()), np.complex64, np.complex128, ml_dtypes.bfloat16]
    dtypes += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
    save(path, {np.dtype(one).name: ramp(3, 5, start=-7, dtype=one) for one in dtypes}, storage)
    with ocp.PyTreeCheckpointer() as checkpointer:
        assert_same_tree(shardkeep.load(path), checkpointer.restore(path))


def test_containers_and_keys_of_every_kind(path):
    tree = {
        "mlp/~/linear_0": {"w": ramp(2), "a.b": ramp(3)},
        "layers": [ramp(2, start=i) for i in range(12)],
        "by number": {3: ramp(1), 20: ramp(2)},
        "empty": {"dict": {}, "list": [], "none": None},
        "key": jax.random.key(7, impl="rbg"),
    }
    save(path, tree)
    assert_same_tree(shardkeep.load(path, jax.eval_shape(lambda: tree)), tree)
    by_text = tree | {"by number": {"3": ramp(1), "20": ramp(2)}}
    assert_same_tree(shardkeep.load(path), by_text)


class Network(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(jnp.tanh(linen.Dense(8)(x)))


NETWORK = Network()
# An optimizer with empty states of two kinds: EmptyState, and MaskedNode.
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.masked(optax.trace(0.5), lambda params: jax.tree.map(lambda p: p.ndim > 1, params)),
    optax.adamw(optax.linear_schedule(1e-2, 1e-3, 10)),
)


def new_state(seed):
    params = NETWORK.init(jax.random.key(seed), jnp.ones((1, 4)))
    state = train_state.TrainState.create(apply_fn=NETWORK.apply, params=params, tx=OPTIMIZER)
    return {"train": state, "key": jax.random.key(seed)}


@jax.jit
def take_step(state):
    key, batch_key = jax.random.split(state["key"])
    x = jax.random.normal(batch_key, (16, 4))
    loss_of = lambda params: jnp.mean((NETWORK.apply(params, x) - x[:, ::-1]) ** 2)  # noqa: E731
    loss, gradients = jax.value_and_grad(loss_of)(state["train"].params)
    return {"train": state["train"].apply_gradients(grads=gradients), "key": key}, loss


def train(state, steps, after_step=lambda step, state: None):
    losses = []
    for step in steps:
        state, loss = take_step(state)
        losses.append(float(loss))
        after_step(step, state)
    return state, losses


def test_a_run_of_orbax_goes_on_under_a_manager_as_if_unbroken(path):
    _, unbroken = train(new_state(0), range(1, 10))
    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as theirs:
        keep = lambda step, state: theirs.save(step, args=ocp.args.StandardSave(state))  # noqa: E731
        state, losses = train(new_state(0), range(1, 4), keep)
    for first in (4, 7):
        with shardkeep.Manager(path, keep=2) as ours:
            restored = ours.restore(new_state(1))
            assert restored.step == first - 1
            assert_same_tree(restored.state, state)
            state, more = train(restored.state, range(first, first + 3), ours.save)
            losses += more
    assert losses == unbroken
    assert [one["step"] for one in report("inspect", path)["steps"]] == [8, 9]


def test_a_conversion_keeps_what_stands_for_an_empty_state(path, tmp_path):
    save(path, state := take_step(new_state(0))[0])
    shardkeep.convert(path, tmp_path / "native", to="shardkeep")
    assert_same_tree(shardkeep.load(tmp_path / "native", new_state(1)), state)


def test_a_module_of_nnx_that_v1_saved(path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    v1.save(path, nnx.state(saved := build(0)))
    assert_same_tree(nnx.state(shardkeep.load(path, build(1))), nnx.state(saved))


def test_each_item_of_a_step_has_a_key(path):
    settings = {"name": "tiny", "sizes": [1, 2.5, None, 2**63]}
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(path, options=options) as manager:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"w": ramp(3)}),
            settings=ocp.args.JsonSave(settings),
            generator=ocp.args.JsonSave({"state": 2**100 + 1}),
            key=ocp.args.JaxRandomKeySave(jax.random.key(0)),
        )
        manager.save(1, args=items, metrics={"loss": float("nan")})
    loaded = shardkeep.load(path, {"state": {"w": np.zeros(3, np.float32)}, "settings": None})
    assert (loaded["settings"], loaded["state"]["w"].tolist()) == (settings, [0, 1, 2])
    assert_has(shardkeep.load(path / "1/state"), {"w": ramp(3)})
    for name, why in (("generator", "beyond 64 bits"), ("key", "only its own handler")):
        with pytest.raises(UnsupportedError, match=f"'{name}' .*{why}"):
            shardkeep.load(path, select=name)


def test_a_large_chunk_is_read_once_however_it_is_taken(path, tmp_path):
    whole = noise(3000, 2048)
    save(path, {"w": place(whole, on_mesh((2, 2), None, "x"))}, chunk_bytes=whole.nbytes)
    before = bytes_read()
    shardkeep.convert(path, tmp_path / "w.safetensors", to="safetensors", memory=32 << 20)
    assert bytes_read() - before < 2.5 * whole.nbytes  # the result is read back, too
    assert_has(shardkeep.load(tmp_path / "w.safetensors"), {"w": whole})

    opened, random = shardkeep.open(path)["w"], np.random.default_rng(1)
    for _ in range(12):
        rows, columns = (slice(*sorted(random.integers(size, size=2))) for size in whole.shape)
        assert opened[rows, columns].tobytes() == whole[rows, columns].tobytes()
    shardkeep.load(path, report=(found := LoadReport()))
    assert found.unverified_bytes == whole.nbytes


def test_a_chunk_that_could_fill_several_files_is_read_once_too(path, tmp_path):
    whole = noise(12000, 1024)
    save(path, {"w": whole}, chunk_bytes=whole.nbytes)
    before = bytes_read()
    shardkeep.convert(path, tmp_path / "native", to="shardkeep", memory=32 << 20)
    assert bytes_read() - before < 1.5 * whole.nbytes
    assert_has(shardkeep.load(tmp_path / "native"), {"w": whole})


def test_an_array_that_was_saved_by_itself(path):
    v1.save(path, jnp.arange(3.0))
    assert_has(shardkeep.load(path), {"state": ramp(3)})


def test_chunks_that_reach_over_the_edge(path):
    save(path, {"w": ramp(7, 5)}, Storage(use_ocdbt=False, use_zarr3=False, use_compression=True))
    metadata = json.loads((path / "w/.zarray").read_text()) | {"chunks": [3, 4]}
    zarr_in(path, "w", metadata=metadata, create=True, delete_existing=True)[...] = ramp(7, 5)
    assert (path / "w/2.1").exists()
    assert_has(shardkeep.load(path), {"w": ramp(7, 5)})


def test_a_chunk_that_the_ocdbt_lacks_is_an_error_and_never_zeros(path):
    save(path, {"w": place(ramp(8, 2, start=1), on_mesh((4,), "x")), "other": ramp(2)})
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/"}).result()
    del store["w/2.0"]
    with pytest.raises(DamagedError, match=r"lacks \[4:6, 0:2\] of 'w'"):
        shardkeep.load(path)
    assert report("verify", path, status=1)["problems"][0]["key"] == "w"
    assert_has(shardkeep.load(path, select="other"), {"other": ramp(2)})


@pytest.mark.parametrize("storage", STORAGES[4:], ids=str)
def test_a_chunks_file_that_is_cut_lost_or_of_another_size_is_named(storage, path, tmp_path):
    save(path, {"w": noise(500, 400)}, storage)
    save(tmp_path / "larger", {"w": noise(600, 400)}, storage)
    name = "w/c/0/0" if storage.use_zarr3 else "w/0.0"
    for damage in (truncate, (tmp_path / "larger" / name).replace, lambda file: file.unlink()):
        damage(path / name)
        with pytest.raises(DamagedError, match=name):
            shardkeep.load(path)
        assert name in str(report("verify", path, status=1)["problems"])


def test_another_compressor_is_refused_by_name(path):
    save(path, {"w": ramp(4)}, STORAGES[4])
    metadata = json.loads((path / "w/.zarray").read_text()) | {"compressor": {"id": "blosc"}}
    zarr_in(path, "w", metadata=metadata, create=True, delete_existing=True)[...] = ramp(4)
    with pytest.raises(UnsupportedError, match=r"'w'.* the compressor blosc"):
        shardkeep.load(path)


def test_several_processes_load_what_others_saved(tmp_path, three_by_two):
    source, expected = unpack("orbax/v0-manager-2-processes", tmp_path)

    def work(rank):
        whole, rows = expected["opt_state.0.mu.embed"], on_mesh((6,), "x")
        target = {"opt_state": [{"mu": {"embed": like(whole, rows)}}], "key": None}
        loaded = shardkeep.load(source, target, partial=True)
        assert_holds(loaded["opt_state"][0]["mu"]["embed"], whole, rows)
        assert jnp.issubdtype(loaded["key"].dtype, jax.dtypes.prng_key)

    three_by_two.run(work)
