"""Keeps a checkpoint from running code where stock DCP's own classes would unpickle it."""

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as stock

from shardkeep._dcp.routing import xla_planners
from shardkeep._errors import naming
from shardkeep._tree import values
from shardkeep._tree.decoder import Decoder


def load_vetted(load_bytes: Callable[..., None], item: Any, data: bytes, decoder: Decoder) -> None:
    """Calls a planner's load_bytes, which unpickles anything.

    It gets the value decoded with the allowed classes, and pickled anew. Other bytes than
    torch.save writes go as they are. They are vetted if the planner hands them, or what it makes of
    them, on to the load_bytes of DCP or of torch_xla.
    """

    def vetted(data: bytes) -> io.BytesIO:
        return io.BytesIO(values.encode(decoder.decode(data))[0])

    def vetting_first(inherited: Any) -> Callable[..., None]:
        return lambda planner, item, value: inherited(planner, item, vetted(value.read()))

    if decoder.allows_all or _is_pickled(data):
        load_bytes(item, io.BytesIO(data) if decoder.allows_all else vetted(data))
        return
    kinds: tuple[Any, ...] = (stock.DefaultLoadPlanner, *xla_planners("SPMDLoadPlanner"))
    originals = {kind: kind.load_bytes for kind in kinds}
    if getattr(load_bytes, "__func__", None) in originals.values():
        vetted(data)  # it raises
    try:
        for kind, inherited in originals.items():
            kind.load_bytes = vetting_first(inherited)
        load_bytes(item, io.BytesIO(data))
    finally:
        for kind, inherited in originals.items():
            kind.load_bytes = inherited


def _is_pickled(item: bytes) -> bool:
    """As a zip of torch.save, or in its older format, whose first pickle is of its magic number."""
    if not zipfile.is_zipfile(io.BytesIO(item)):
        return item[:1] == b"\x80" and b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19" in item[:32]
    return any(name.endswith("/data.pkl") for name in zipfile.ZipFile(io.BytesIO(item)).namelist())


@contextlib.contextmanager
def vetting_for_stock(reader: Any, planner: Any, decoder: Decoder) -> Iterator[None]:
    """For a load that stock DCP makes, with this reader and this planner."""
    if isinstance(reader, stock.FileSystemReader):
        vet_indexes(reader, decoder)
    original = planner.load_bytes

    def load_bytes(item: Any, value: io.BytesIO) -> None:
        with naming(item.dest_index.fqn.__str__):
            load_vetted(original, item, value.read(), decoder)

    planner.load_bytes = load_bytes
    try:
        yield
    finally:
        del planner.load_bytes


def vet_indexes(reader: Any, decoder: Decoder) -> None:
    """Raises if what a FileSystemReader will unpickle uses a class that is not allowed."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    for name in () if decoder.allows_all else (".metadata", f"__{rank}.metadata"):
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
