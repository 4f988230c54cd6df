"""Keeps a checkpoint from running code where stock DCP or a planner unpickles it."""

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as stock

from shardkeep._dcp.locations import without_credentials
from shardkeep._errors import naming, origin_of, reworded
from shardkeep._tree import values
from shardkeep._tree.decoder import Decoder
from shardkeep._xla import hooks as xla_hooks

# The opcode with which a pickle of protocol 2 or later begins.
_PICKLE_START = b"\x80"
# The pickled number near the start of a file in the older format of torch.save.
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def load_bytes_safely(
    load_bytes: Callable[..., None], item: Any, data: bytes, decoder: Decoder
) -> None:
    """Calls a planner's load_bytes, which would unpickle anything, with a value that is safe.

    A value that torch.save wrote is decoded with the allowed classes, and pickled anew. Any other
    bytes are in a format of the planner's, and go as they are. But the planner may hand them, or
    what it makes of them, on to its base class, so that is patched to check them meanwhile.
    """

    def checked(data: bytes) -> io.BytesIO:
        return io.BytesIO(values.encode(decoder.decode(data))[0])

    def checking_first(inherited: Any) -> Callable[..., None]:
        return lambda planner, item, value: inherited(planner, item, checked(value.read()))

    if decoder.allows_all or _is_from_torch_save(data):
        load_bytes(item, io.BytesIO(data) if decoder.allows_all else checked(data))
        return
    bases: tuple[Any, ...] = (stock.DefaultLoadPlanner, *xla_hooks.planner_classes(for_load=True))
    originals = {base: base.load_bytes for base in bases}
    if getattr(load_bytes, "__func__", None) in originals.values():
        checked(data)  # raises, as the planner has no format of its own
    try:
        for base, inherited in originals.items():
            base.load_bytes = checking_first(inherited)
        load_bytes(item, io.BytesIO(data))
    finally:
        for base, inherited in originals.items():
            base.load_bytes = inherited


def _is_from_torch_save(item: bytes) -> bool:
    """True if torch.save wrote these bytes, as a zip or in its older format."""
    if not zipfile.is_zipfile(io.BytesIO(item)):
        return item.startswith(_PICKLE_START) and _LEGACY_MAGIC in item[:32]
    return any(name.endswith("/data.pkl") for name in zipfile.ZipFile(io.BytesIO(item)).namelist())


@contextlib.contextmanager
def guarding_stock_load(reader: Any, planner: Any, decoder: Decoder) -> Iterator[None]:
    """Checks what stock DCP unpickles while it loads with this reader and this planner."""
    if isinstance(reader, stock.FileSystemReader):
        check_indexes(reader, decoder)
    original = planner.load_bytes

    def load_bytes(item: Any, value: io.BytesIO) -> None:
        with naming(item.dest_index.fqn.__str__):
            load_bytes_safely(original, item, value.read(), decoder)

    planner.load_bytes = load_bytes
    try:
        yield
    finally:
        del planner.load_bytes


def check_indexes(reader: Any, decoder: Decoder) -> None:
    """Raises if what a FileSystemReader will unpickle uses a class that is not allowed."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    for name in () if decoder.allows_all else (".metadata", f"__{rank}.metadata"):
        path = reader.fs.concat_path(reader.path, name)
        if not reader.fs.exists(path):
            continue
        with reader.fs.create_stream(path, "rb") as stream:
            index = stream.read()
        # A reader of the user's may keep the index in another form, and then reads that itself.
        is_stocks = type(reader).read_metadata is stock.FileSystemReader.read_metadata
        if is_stocks or index.startswith(_PICKLE_START):
            try:
                decoder.unpickle(index)
            except Exception as error:
                failure = reworded(error, f"'{name}': ")
                failure.path = str(without_credentials(path))
                raise failure from origin_of(error)
