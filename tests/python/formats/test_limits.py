"""A checkpoint past a limit is refused by that limit's name, in little memory and time."""

import json
import os
import pickle
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import UnsupportedError, _core
from shardkeep._tree.values import Encoded
from support.tools import files_in

MIB, GIB = 2**20, 2**30

# Running out of processor time kills the process, and running out of memory gives another message.
LOAD_UNDER_CAPS = """
import resource, sys, shardkeep
sys.modules["torch"] = None  # whose libraries alone would fill the cap
path, memory = sys.argv[1], int(sys.argv[2])
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + memory, in_use + memory))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    shardkeep.load(path)
except shardkeep.CheckpointError as error:
    print(type(error).__name__, error)
"""


def refusal_of(path, memory=512 * MIB):
    """The class and the message of the error that a load raises, in a process of its own."""
    command = [sys.executable, "-c", LOAD_UNDER_CAPS, path, str(memory)]
    # Otherwise each thread reserves addresses for a heap of its own.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(command, env=environment, text=True)


def write_sparse(file, head, size, tail=b""):
    with file.open("wb") as out:
        out.write(head)
        out.truncate(size)
        out.seek(size - len(tail))
        out.write(tail)


def manifest_with(**changes):
    """Changes fields and columns in the manifest of {"w": 2 bytes}, and mends its checksum."""

    def make(path):
        shardkeep.save(path, {"w": np.zeros(2, np.uint8)})
        [file] = path.glob("manifest.*")
        manifest = json.loads(file.read_bytes())
        del manifest["crc32"]
        for name, value in changes.items():
            manifest[name] = manifest[name] | value if isinstance(value, dict) else value
        body = json.dumps(manifest)[1:].encode()
        file.write_bytes(b'{"crc32":"%08x",' % zlib.crc32(body) + body)

    return make


def same(number, count):
    return [[number, 0, count]]


def arrays(count):
    zeros = same(0, count)
    columns = {"layout": zeros, "lane": zeros, "rotations": zeros}
    return columns | {
        "dtype": {"words": ["uint8"], "uses": zeros},
        "rotation_length": same(1, count),
    }


def containers(kind, keys, parents):
    zeros = same(0, len(keys) + 1)
    return {
        "kind": {"words": [kind], "uses": zeros},
        "type": {"words": [""], "uses": zeros},
        "key": [None, *keys],
        "parent": [-1, *parents],
        "holders": zeros,
        "array": same(-1, len(keys) + 1),
    }


def combs(teeth, step):
    """Tall boxes beside flat ones, so that each flat one cuts across all the tall ones."""
    tall = [[[0, step * i], [teeth, 1]] for i in range(teeth)]
    return [teeth, step * teeth + 1], tall + [[[i, step * teeth], [1, 1]] for i in range(teeth)]


def intricate_layout(path):
    shape, boxes = combs(5000, 1)
    layout = {"shape": shape, "boxes": boxes, "holders": same(0, len(boxes))}
    manifest_with(layouts=[layout])(path)


def long_manifest(path):
    shardkeep.save(path, {})
    os.truncate(next(path.glob("manifest.*")), GIB + 1)


def nested(inner, levels, width=1, kind=list):
    for _ in range(levels):
        inner = kind([inner] * width)
    return inner


def value_of(pickled):
    return lambda path: shardkeep.save(path, {"v": Encoded(_core.frame_value(pickled()))})


def file_of(name, head, size=None, tail=b""):
    def make(path):
        path.mkdir()
        start = head() if callable(head) else head
        write_sparse(path / name, start, size or len(start), tail)

    return make


def stock_index(entries, places=()):
    """Records may be dicts, and so may the keys of one, if it is written by hand."""

    def pickled():
        bare = [pickle.dumps(part, 2)[2:-1] for place in places for part in place]
        start = pickle.dumps({"state_dict_metadata": entries()}, 2)[:-1]
        return start + b"U\x0cstorage_data}(" + b"".join(bare) + b"us."

    return file_of(".metadata", pickled)


def place(offsets=None, file="__0_0.distcp", length=1, name="w", **more):
    where = {"relative_path": file, "offset": 0, "length": length}
    return {"fqn": name, "offset": offsets}, where | more


def stock_tensor(shape, boxes):
    chunks = [{"offsets": offsets, "sizes": sizes} for offsets, sizes in boxes]
    return {"properties": {"dtype": "uint8"}, "size": shape, "chunks": chunks}


def stock_sieves(tensors, teeth):
    shape, boxes = combs(teeth, 2)
    names = [f"w{number}" for number in range(tensors)]
    places = [place(at, name=name) for name in names for at, _ in boxes]
    return stock_index(lambda: dict.fromkeys(names, stock_tensor(shape, boxes)), places)


def shared_chunks():
    return dict.fromkeys(map(str, range(4097)), stock_tensor([1], [([0], [1])] * 4096))


def zstd_of_zeros(path):
    blocks = 4 * GIB // (128 * 1024) + 100
    run = (128 * 1024 * 8 + 2).to_bytes(3, "little") + b"\0"
    frame = b"\x28\xb5\x2f\xfd\x00\x58" + run * blocks + b"\1\0\0"
    where = place(length=len(frame), transform_descriptors=["stream.zstd/1"])
    stock_index(lambda: {"w": {}}, [where])(path)
    (path / "__0_0.distcp").write_bytes(frame)


def zip_end(directory_bytes, offset):
    return b"PK\5\6" + struct.pack("<8xII2x", directory_bytes, offset)


def long_pickle_in_zip(path):
    """The directory comes before the pickle, where 32 bits reach it."""
    size, name = 4 * GIB + 1, b"a/data.pkl"
    record = b"PK\1\2" + struct.pack("<16xIIHH14x", 2**32 - 1, 2**32 - 1, len(name), 20)
    record += name + struct.pack("<HHQQ", 1, 16, size, size)
    head = b"PK\3\4" + bytes(26) + record
    file_of("pytorch_model.bin", head, size + 200, zip_end(len(record), 30))(path)


def safetensors_of(header):
    text = json.dumps(header).encode()
    return file_of("model.safetensors", struct.pack("<Q", len(text)) + text)


def torch_file(make):
    return lambda path: torch.save(make(), path)


INDEX = "model.safetensors.index.json"
LEGACY = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
STOCK = b"\x80\x02ctorch.distributed.checkpoint.metadata\n"
MANY = 2**27
PAST_A_LIMIT = {
    "bytes in a manifest": [long_manifest],
    "numbers in a manifest": [
        manifest_with(layouts=[{"shape": [2], "holders": same(0, MANY)}]),
        manifest_with(
            world_size=2**22, groups=[{"first": [[0, 1, 99]], "shift": 1, "count": 2**21}]
        ),
        manifest_with(files={"stream": [[0, 1, MANY // 4]]}),
    ],
    "entries": [
        manifest_with(arrays=arrays(2**22 + 1)),
        torch_file(lambda: nested(torch.ones(1), 60, width=2)),
    ],
    "bytes in the names": [
        manifest_with(nodes=containers("mapping", ["k" * MIB, *range(1024)], [0, [1, 0, 1024]])),
        torch_file(lambda: {"k" * MIB: [torch.ones(1)] * 1024}),
    ],
    "missing items in lists": [
        manifest_with(nodes=containers("list", [2**24 - 1] * 2, [0, 1])),
    ],
    "levels of nesting\n": [manifest_with(nodes=containers("list", [0] * 402, [[0, 1, 402]]))],
    "dimensions": [
        manifest_with(layouts=[{"shape": [1] * 65, "holders": [0]}]),
        safetensors_of({"w": {"dtype": "U8", "shape": [0] * 65, "data_offsets": [0, 0]}}),
        stock_index(lambda: {"w": stock_tensor([1] * 65, [])}),
        torch_file(lambda: torch.ones([1] * 65)),
    ],
    "ranks": [manifest_with(world_size=2**22 + 1)],
    "pieces\n": [
        manifest_with(
            layouts=[{"shape": [MIB], "cuts": [[[0, 1, MIB]]], "holders": same(0, MIB)}],
            arrays=arrays(2**13 + 1),
        )
    ],
    "bytes in a checkpoint": [
        manifest_with(layouts=[{"shape": [2**52], "holders": [0]}], arrays=arrays(17)),
        torch_file(lambda: [torch.ones(1).expand(2**52) for _ in range(5)]),
    ],
    "bytes in a pickled value": [
        manifest_with(
            layouts=[{"shape": [2 * GIB + 1], "holders": [0]}],
            arrays={"dtype": {"words": ["value"], "uses": [0]}},
        )
    ],
    "bytes in the index of a data file": [
        manifest_with(files={"size": [2**40], "index_size": [GIB + 1]})
    ],
    "steps to prove": [intricate_layout],
    "gaps and overlaps": [stock_sieves(1, 1030), stock_sieves(5, 500)],
    "levels of nesting in JSON": [
        manifest_with(novelty=nested(0, 64)),
        safetensors_of({"__metadata__": nested(0, 64)}),
        file_of(INDEX, b"[" * MIB),
    ],
    "values in JSON": [file_of(INDEX, lambda: b"," * MANY)],
    "bytes in a JSON index": [file_of(INDEX, b"{", 256 * MIB + 1)],
    "bytes in the header of a safetensors file": [
        file_of("model.safetensors", struct.pack("<Q", 100_000_001) + b"{", GIB)
    ],
    "bytes in an index of stock DCP": [
        file_of(".metadata", STOCK, 4 * GIB + 1),
        file_of(".metadata", b"", 4 * GIB + 1),
    ],
    "pieces in an index of stock DCP": [stock_index(shared_chunks)],
    "bytes in the name of a file": [stock_index(dict, [place(file="f" * 4097)])],
    "fields in a pickled record": [stock_index(lambda: {"w": dict.fromkeys(range(257))})],
    "bytes in a pickle\n": [
        long_pickle_in_zip,
        file_of(
            "pytorch_model.bin", LEGACY + b"\x80\x04\x8e" + struct.pack("<Q", 4 * GIB), 5 * GIB
        ),
    ],
    "objects in a pickle": [file_of(".metadata", lambda: b"\x80\x02" + b"N" * (MANY + 1))],
    "slots in the memo": [
        file_of(
            ".metadata",
            b"\x80\x03B" + struct.pack("<I", MANY),
            MANY + 13,
            b"r" + struct.pack("<I", MANY) + b".",
        )
    ],
    "levels of nesting in a pickle": [
        file_of(
            "pytorch_model.bin", lambda: _core.frame_value(b"\x80\x02N" + b"\x85" * MIB + b".")
        ),
        # Python would overflow its stack to hash this key.
        value_of(lambda: b"\x80\x02}N" + b"\x85" * MIB + b"Ns."),
    ],
    "bytes in the directory of a zip": [
        file_of("pytorch_model.bin", b"PK\3\4", GIB, zip_end(512 * MIB + 1, 0))
    ],
    "bytes that a compressed item may have": [zstd_of_zeros],
}


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        pytest.param(limit, make, id=f"{limit.strip()}-{number}")
        for limit, makers in PAST_A_LIMIT.items()
        for number, make in enumerate(makers)
    ],
)
def test_the_limit_is_named(path, limit, make):
    make(path)
    assert re.search(rf"^UnsupportedError .*past the limit of \d+ {limit}", refusal_of(path))


def test_shared_values_take_no_more_memory_than_their_limit(path):
    torch.save([torch.ones(1)] + ["v" * MIB] * 10_000, path)
    assert re.match("UnsupportedError .*bytes in all values", refusal_of(path, 5 * GIB))


@pytest.mark.parametrize(
    ("pickled", "complaint"),
    [
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "its memo is larger than itself"),
        (b"Np4000000000\n.", "its memo is larger than itself"),
        (b"\x80\x05\x96" + struct.pack("<Q", 2**35) + b".", "ends too early"),
    ],
)
def test_python_is_not_told_to_allocate_what_a_value_claims(path, pickled, complaint):
    value_of(lambda: pickled)(path)
    assert re.match(f"DamagedError .*{complaint}", refusal_of(path))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_the_check_of_a_value_knows_every_protocol(path, protocol):
    loop = ([],)
    loop[0].append(loop)
    texts = [str(number) for number in range(300)]
    plain = [None, True, 1, 300, -70_000, 2**70, 2**3000, 0.5, "é" * 300, b"b" * 300, texts, texts]
    plain += [bytearray(b"x"), (), (1, 2), (1, 2, 3), (1, 2, 3, 4), {1}, frozenset([2]), {3: 4}]
    value_of(lambda: pickle.dumps([plain, loop], protocol))(path)
    loaded, loop = shardkeep.load(path)["v"]
    assert loaded == plain
    assert loop[0][0] is loop


def chain_of_tuples(length):
    """Each is pickled before the one that holds it, so the pickler never goes deep."""
    links = [(None,)]
    while len(links) < length:
        links.append((links[-1],))
    return slice(links)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: {"k" * MIB: [np.zeros(1)] * 1024}, "bytes in the names of all entries"),
        (lambda: chain_of_tuples(1001), "1000 levels of nesting in a pickle"),
        (lambda: slice(torch.ones(1), chain_of_tuples(1001)), "1000 levels of nesting in a pickle"),
        (lambda: torch.ones([1] * 65), "64 dimensions"),
        (lambda: nested(np.zeros(1), 199), "more than 200 levels"),
    ],
)
def test_a_save_refuses_what_a_load_would(path, make, complaint):
    shardkeep.save(path, {"step": 1})
    before = files_in(path)
    with pytest.raises(UnsupportedError, match=complaint):
        shardkeep.save(path, {"bad": make()})
    assert files_in(path) == before


def test_what_is_at_the_limits_comes_back(path):
    state = {"deep": nested(np.ones(1), 198), "wide": torch.ones([1] * 64)}
    shardkeep.save(path, state | {"chain": chain_of_tuples(1000)})
    loaded = shardkeep.load(path)
    assert loaded["deep"] == state["deep"]
    assert loaded["wide"].shape == state["wide"].shape
    assert len(loaded["chain"].stop) == 1000


@pytest.mark.parametrize("name", ["../secret", "a/../../secret", "{}/secret", "%2e%2E/secret"])
@pytest.mark.parametrize("index", [".metadata", INDEX, "pytorch_model.bin.index.json"])
def test_no_name_leads_a_load_outside(path, tmp_path, index, name):
    name = name.format(tmp_path)
    torch.save({"w": 1}, tmp_path / "secret")
    if index == ".metadata":
        size = (tmp_path / "secret").stat().st_size
        stock_index(lambda: {"w": {}}, [place(file=name, length=size)])(path)
    else:
        file_of(index, json.dumps({"weight_map": {"w": name}}).encode())(path)
    (path / "a").mkdir()
    for given in [path] if index == ".metadata" else [path, path / index]:
        with pytest.raises(UnsupportedError, match="outside the checkpoint"):
            shardkeep.load(given)


@pytest.mark.parametrize("kind", ["stock", "own"])
def test_no_name_or_link_leads_an_overwrite_to_delete_outside(path, tmp_path, kind):
    outside = tmp_path / "outside"
    outside.mkdir()
    for name in ("0.distcp", "__0_0.distcp"):
        (outside / name).write_text("kept")
    if kind == "stock":
        stock_index(dict, [place(file="../outside/__0_0.distcp")])(path)
        index = (path / ".metadata").read_bytes()
        (path / ".metadata").write_bytes(STOCK + b"Metadata\n0" + index[2:])
        link, target = path / "__0_0.distcp", outside / "__0_0.distcp"
    else:
        manifest_with(id="/../../outside")(path)
        link, target = path / f"data.{1:018}-{0:012}", outside
    link.symlink_to(target)
    shardkeep.save(path, {"step": 2})
    assert not link.is_symlink()
    assert [file.read_text() for file in outside.iterdir()] == ["kept", "kept"]
