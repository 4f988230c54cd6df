"""Paths as people type them."""

import os
import re
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote_to_bytes

from shardkeep._errors import CheckpointError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# One slash is enough, as pathlib turns gs://bucket into gs:/bucket.
_SCHEME = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]*):/")
_FILE_URL = re.compile(rb"file:(?://(?:localhost)?)?(/.*)", re.DOTALL)


class Location(NamedTuple):
    typed: bytes
    resolved: bytes


def is_url(path: PathLike) -> bool:
    raw = os.fsencode(path)
    return bool(_SCHEME.match(raw)) and not _FILE_URL.match(raw)


def locate(path: PathLike) -> Location:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise CheckpointError(
            f"the path comes first and must be a str or a Path, not a {type(path).__name__}"
        )
    raw = os.fsencode(path)
    if is_url(raw):
        raise CheckpointError(
            "this version of shardkeep takes no URLs; mount the bucket and pass the mount's path"
        )
    if url := _FILE_URL.match(raw):
        raw = unquote_to_bytes(url[1])
    if not raw or b"\0" in raw:
        raise CheckpointError("the path is empty or holds a NUL character")
    expanded = os.path.expanduser(raw)
    if expanded.startswith(b"~") and b"/" in expanded and not os.path.lexists(raw.split(b"/")[0]):
        raise CheckpointError("the path starts with the home of an unknown user; did you mean ~/?")
    if os.path.isfile(expanded):  # the files that an index names lie beside a link to it
        folder, name = os.path.split(expanded)
        return Location(os.path.normpath(raw), os.path.join(os.path.realpath(folder), name))
    return Location(os.path.normpath(raw), os.path.realpath(expanded))
