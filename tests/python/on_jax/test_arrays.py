"""JAX arrays of every kind, in one process with four devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_job import as_on_accelerators, assert_holds, like, on_mesh, place, ramp

import shardkeep
from shardkeep import MismatchError, UnsupportedError, UsageError
from support.tools import python


@pytest.fixture(params=[contextlib.nullcontext, as_on_accelerators], ids=["in place", "staged"])
def _either_way(request):
    with request.param():
        yield


either_way = pytest.mark.usefixtures("_either_way")
DTYPES = "bool uint8 int32 float16 bfloat16 float32 complex64 float8_e4m3fn float8_e5m2 int4 uint4"


@either_way
@pytest.mark.parametrize("dtype", [*DTYPES.split(), "float4_e2m1fn"])
def test_every_dtype_keeps_its_bits_on_another_sharding(path, dtype):
    whole = ramp(4, 8, start=-9, dtype=jnp.dtype(dtype))
    shardkeep.save(path, place(whole, on_mesh((2, 2), "x")))
    sharding = on_mesh((4,), None, "x")
    assert_holds(shardkeep.load(path, like(whole, sharding)), whole, sharding)


@either_way
@pytest.mark.parametrize("shape", [(), (1,), (0,), (4, 0), (0, 4)])
def test_scalars_and_arrays_without_elements(path, shape):
    whole, sharding = ramp(*shape, start=3), on_mesh((4,), *["x"] * (shape == (4, 0)))
    shardkeep.save(path, {"a": place(whole, sharding)})
    assert_holds(shardkeep.load(path, {"a": like(whole, sharding)})["a"], whole, sharding)


@either_way
@pytest.mark.parametrize("algorithm", ["threefry2x32", "rbg"])
def test_a_typed_key_gives_the_same_next_draw(path, algorithm):
    def keys(seed, *spec):
        one = jax.random.key(seed, impl=algorithm)
        return {"one": one, "many": jax.device_put(jax.random.split(one, 4), on_mesh((4,), *spec))}

    def draws(state):
        return jax.random.bits(state["one"]), jax.vmap(jax.random.bits)(state["many"]).tolist()

    shardkeep.save(path, keys(7, "x"))
    for into in (keys(0), keys(0, "x"), jax.eval_shape(lambda: keys(0)), None):
        assert draws(shardkeep.load(path, into)) == draws(keys(7)) != draws(keys(0))
    assert shardkeep.load(path, keys(0, "x"))["many"].sharding == on_mesh((4,), "x")


def test_a_key_of_another_algorithm_is_refused_although_its_data_would_fit(path):
    shardkeep.save(path, {"rng": jax.random.key(0, impl="rbg")})
    with pytest.raises(MismatchError, match=r"jax\[rbg\].*unsafe_rbg") as caught:
        shardkeep.load(path, {"rng": jax.random.key(0, impl="unsafe_rbg")})
    assert caught.value.key == "rng"


@either_way
@pytest.mark.parametrize("overlap", [False, True])
def test_arrays_may_be_donated_right_after_an_async_save(tmp_path, overlap):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = step(place(ramp(2048, 1024), on_mesh((2, 2), "x")))
    for number in range(1, 4):
        pending = shardkeep.async_save(tmp_path / str(number), array, overlap=overlap)
        array = step(array)
    pending.result()
    for number in range(1, 4):
        assert np.array_equal(shardkeep.load(tmp_path / str(number)), ramp(2048, 1024) + number)
    step(array)
    assert array.is_deleted()  # nothing keeps a hold on it


def test_loaded_replicas_do_not_disturb_each_other_when_donated(path):
    shardkeep.save(path, ramp(64, 64))
    array = shardkeep.load(path, like(ramp(64, 64), sharding := on_mesh((4,))))
    result = jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    assert_holds(result, ramp(64, 64, start=1), sharding)


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
@pytest.mark.parametrize("save", [shardkeep.save, lambda *a: shardkeep.async_save(*a).result()])
def test_a_shard_of_several_pieces_leaves_its_device_in_slices_and_once(path, kind, save):
    whole, sharding = ramp(4, 9 << 20), on_mesh((2, 2), "x").with_memory_kind(kind)
    array = place(whole, sharding)
    with (
        as_on_accelerators() as copies,
        jax.set_mesh(sharding.mesh),
        jax.transfer_guard("disallow"),
    ):
        save(path, array)
        loaded = shardkeep.load(path, like(whole, sharding))
    assert_holds(loaded, whole, sharding)
    if kind == "pinned_host":
        # No device can sum or slice that. Each shard is copied whole, to compare and to write.
        assert copies == [whole.nbytes // 2] * 8
    else:
        assert sum(copies) == whole.nbytes
        assert max(copies) <= 64 << 20


def test_the_result_is_as_free_to_move_and_as_weakly_typed_as_the_target(path):
    def state():
        return {"scale": jnp.asarray(2.0), "count": jnp.ones((), "int32")}

    shardkeep.save(path, state())
    weight = place(ramp(4, dtype=jnp.bfloat16), on_mesh((4,), "x"))
    for into in (state(), jax.eval_shape(state)):
        result = jax.jit(lambda s, w: w * s["scale"] * s["count"])(
            shardkeep.load(path, into), weight
        )
        assert (result.dtype, result.tolist()) == (jnp.bfloat16, [0, 2, 4, 6])


def test_a_target_from_eval_shape_takes_the_current_mesh(path):
    shardkeep.save(path, {"w": ramp(4, 2)})
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",))):
        into = jax.eval_shape(lambda: {"w": jnp.zeros((4, 2), out_sharding=jax.P("x", None))})
        sharding = jax.NamedSharding(mesh, jax.P("x", None))
        assert_holds(shardkeep.load(path, into)["w"], ramp(4, 2), sharding)
    abstract = jax.NamedSharding(mesh.abstract_mesh, jax.P("x"))
    with pytest.raises(UsageError, match=r"abstract mesh.*set_mesh") as caught:
        shardkeep.load(path, {"w": like(ramp(4, 2), abstract)})
    assert caught.value.key == "w"


def test_a_process_with_only_numpy_lists_and_reads_it(path):
    state = {"w": place(ramp(4, 6), on_mesh((2, 2), "x", "y")), "key": jax.random.key(5)}
    shardkeep.save(path, state)
    code = """
        import sys, shardkeep
        with shardkeep.open(sys.argv[1]) as opened:
            print(list(opened.keys()), opened["w"].shape, opened["w"][:].ravel().tolist())
        print(shardkeep.load(sys.argv[1])["key"].tolist())
    """
    listing, key = python(code, path, without=["jax", "torch"]).splitlines()
    assert (listing, key) == (f"['w', 'key'] (4, 6) {ramp(24).tolist()}", "[0, 5]")


def deleted():
    (array := jnp.ones(3)).delete()
    return array


def unreduced():
    mesh = jax.make_mesh((4,), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P(unreduced={"x"}))
    parts = [jax.device_put(ramp(2), device) for device in mesh.devices.flat]
    return jax.make_array_from_single_device_arrays((2,), sharding, parts)


@pytest.mark.parametrize(
    ("make", "kind", "cause"),
    [
        (deleted, UsageError, "deleted.*donated"),
        (unreduced, UnsupportedError, "unreduced"),
        (lambda: like(ramp(2), None), UsageError, "no data"),
    ],
)
def test_an_array_without_its_values_is_refused_by_name(path, make, kind, cause):
    shardkeep.save(path, "old")
    with pytest.raises(kind, match=cause) as caught:
        shardkeep.save(path, {"params": [{"w": make()}]})
    assert caught.value.key == "params.0.w"
    assert shardkeep.load(path) == "old"


@pytest.mark.parametrize("call", [shardkeep.save, shardkeep.async_save, shardkeep.load])
def test_a_traced_value_is_refused_by_name(path, call):
    shardkeep.save(path, {"a": {"w": jnp.ones(2)}})
    with pytest.raises(UsageError, match="outside jit") as caught:
        jax.jit(lambda w: call(path, {"a": {"w": w}}))(jnp.ones(2))
    assert caught.value.key == "a.w"


def test_a_sharding_that_does_not_fit_the_shape_is_refused_by_name(path):
    shardkeep.save(path, {"w": ramp(6, 2)})
    with pytest.raises(UsageError, match=r"sharding.*\(6, 2\)") as caught:
        shardkeep.load(path, {"w": like(ramp(6, 2), on_mesh((4,), "x"))})
    assert caught.value.key == "w"


def test_64_bits_are_never_narrowed_in_silence(path):
    whole = ramp(4, start=2**40, dtype=np.int64)
    shardkeep.save(path, {"ids": whole})
    for into, kind in ((like(whole, None), UsageError), (jnp.asarray(whole), MismatchError)):
        with pytest.raises(kind, match=r"int64.*enable_x64") as caught:
            shardkeep.load(path, {"ids": into})
        assert caught.value.key == "ids"
    assert np.array_equal(shardkeep.load(path)["ids"], whole)
    with jax.enable_x64(True):
        sharding = on_mesh((4,), "x")
        assert_holds(shardkeep.load(path, {"ids": like(whole, sharding)})["ids"], whole, sharding)


def test_a_cast_on_request(path):
    shardkeep.save(path, jnp.asarray(ramp(8) / 3))
    narrow, sharding = (ramp(8) / 3).astype(jnp.bfloat16), on_mesh((4,), "x")
    assert_holds(shardkeep.load(path, like(narrow, sharding), cast=True), narrow, sharding)


def test_a_private_name_that_jax_has_dropped_is_named(path, monkeypatch):
    shardkeep.save(path, {"scale": (scale := jnp.asarray(2.0))})
    monkeypatch.delattr("jax._src.lax.lax._convert_element_type")
    with pytest.raises(UnsupportedError, match=r"JAX \S+ lacks jax._src.*upgrade") as caught:
        shardkeep.load(path, {"scale": scale})
    assert caught.value.key == "scale"
