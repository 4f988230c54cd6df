"""Keeps a checkpoint from running code where stock DCP's own classes would unpickle it."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as stock

from shardkeep._dcp.routing import xla_planners
from shardkeep._errors import naming
from shardkeep._state import values
from shardkeep._state.decoder import Decoder


def vetted_bytes(planner: Any, item: bytes, decoder: Decoder) -> bytes:
    """What to hand a planner's load_bytes, which unpickles anything.

    That is the value, decoded with the allowed classes and pickled anew. Other bytes than
    torch.save writes go as they are, but only to a load_bytes of the user's own.
    """
    known: tuple[Any, ...] = (stock.DefaultLoadPlanner, *xla_planners("SPMDLoadPlanner"))
    is_own_hook = all(type(planner).load_bytes is not kind.load_bytes for kind in known)
    if decoder.allows_all or (is_own_hook and not _is_pickled(item)):
        return item
    return values.encode(decoder.decode(item))[0]


def _is_pickled(item: bytes) -> bool:
    """As a zip of torch.save, or in its older format, whose first pickle is of its magic number."""
    if not zipfile.is_zipfile(io.BytesIO(item)):
        return item[:1] == b"\x80" and b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19" in item[:32]
    return any(name.endswith("/data.pkl") for name in zipfile.ZipFile(io.BytesIO(item)).namelist())


@contextlib.contextmanager
def vetting_for_stock(reader: Any, planner: Any, decoder: Decoder) -> Iterator[None]:
    """For a load that stock DCP makes, with this reader and this planner."""
    if isinstance(reader, stock.FileSystemReader) and not decoder.allows_all:
        _vet_indexes(reader, decoder)
    original = planner.load_bytes

    def load_bytes(item: Any, value: io.BytesIO) -> None:
        with naming(item.dest_index.fqn.__str__):
            vetted = vetted_bytes(planner, value.read(), decoder)
        original(item, io.BytesIO(vetted))

    planner.load_bytes = load_bytes
    try:
        yield
    finally:
        del planner.load_bytes


def _vet_indexes(reader: Any, decoder: Decoder) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    for name in (".metadata", f"__{rank}.metadata"):
        path = reader.fs.concat_path(reader.path, name)
        if not reader.fs.exists(path):
            continue
        with reader.fs.create_stream(path, "rb") as stream:
            index = stream.read()
        # A reader of the user's may keep it in another form, and then reads that itself.
        is_stocks = type(reader).read_metadata is stock.FileSystemReader.read_metadata
        if is_stocks or index.startswith(b"\x80"):
            with naming(name.__str__):
                decoder.unpickle(index)
