"""Turns paths and URLs, as people type them, into Locations."""

import os
import posixpath
import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes

from shardkeep._errors import UsageError
from shardkeep._runtime.advice import option_names
from shardkeep._runtime.secrets import is_signed, without_secrets

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# The cloud that each scheme means.
_CLOUDS = {"gs": "gs", "gcs": "gs", "s3": "s3", "s3a": "s3", "az": "az"}
# fsspec chains schemes, as in simplecache::ftp://host.
_SCHEME = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]*):(/+)", re.ASCII)
_FILE_URL = re.compile(rb"(?:file|local):(?://(?:localhost)?)?(/.*)", re.DOTALL)
# What abspath or a stray quote makes of a URL, such as /home/me/gs:/bucket.
_MANGLED_URL = re.compile(rf"(.*/|)\s*['\"]?(?:{'|'.join(_CLOUDS)}):(?=/)", re.IGNORECASE)


@dataclass(frozen=True)
class Url:
    """A URL, taken apart."""

    # The URL as it was given, with any credentials.
    text: str = field(repr=False)
    scheme: str
    # "gs", "s3" or "az", with the bucket and the key within it. All empty for any other scheme.
    cloud: str = ""
    bucket: str = ""
    key: str = ""
    # Whether fsspec is to reach it although it is on one of those clouds.
    through_fsspec: bool = False
    # An fsspec file system that the caller has made, to be used as it is.
    file_system: Any = None


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is.

    Attributes:
        typed: The path as the caller gave it, normalized.
        resolved: The absolute path without links, or the URL. Like `typed`, it goes into messages
            and to the other ranks, and so holds no credentials.
        url: What a client needs to reach it. None for a local path.
    """

    typed: bytes
    resolved: bytes
    url: Url | None = None

    def __fspath__(self) -> str:
        return os.fsdecode(self.resolved)

    def parent(self) -> "Location":
        url = self.url and replace(
            self.url,
            text=posixpath.dirname(self.url.text.rstrip("/")),
            key=posixpath.dirname(self.url.key),
        )
        resolved = os.path.dirname(self.resolved)
        return Location(os.path.dirname(self.typed) or resolved, resolved, url)

    def child(self, name: str) -> "Location":
        url = self.url and replace(
            self.url,
            text=posixpath.join(self.url.text, name),
            key=posixpath.join(self.url.key, name),
        )
        typed, resolved = (os.path.join(p, name.encode()) for p in (self.typed, self.resolved))
        return Location(typed, resolved, url)


def is_url(path: PathLike) -> bool:
    return bool(_SCHEME.match(os.fsdecode(path))) and not _FILE_URL.match(os.fsencode(path))


def locate(path: PathLike) -> Location:
    """Checks and resolves a path or a URL. Raises UsageError for one that cannot be meant."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise UsageError(
            f"the path comes first and must be a str or a Path, not a {type(path).__name__}"
        )
    raw = os.fsencode(path)
    if url := _FILE_URL.match(raw):
        raw = unquote_to_bytes(url[1])
    if not raw or b"\0" in raw:
        raise UsageError("the path is empty or holds a NUL character")
    if is_url(path):
        return _locate_url(os.fsdecode(raw), has_lost_a_slash=isinstance(path, os.PathLike))
    _refuse_mangled_url(os.fsdecode(raw))
    expanded = os.path.expanduser(raw)
    if expanded.startswith(b"~") and b"/" in expanded and not os.path.lexists(raw.split(b"/")[0]):
        raise UsageError("the path starts with the home of an unknown user; did you mean ~/?")
    if os.path.isfile(expanded):  # a link to an index is kept: its files lie beside the link
        folder, name = os.path.split(expanded)
        return Location(os.path.normpath(raw), os.path.join(os.path.realpath(folder), name))
    return Location(os.path.normpath(raw), os.path.realpath(expanded))


def _refuse_mangled_url(path: str) -> None:
    """Raises if a local path seems to have been a URL, and would make a folder such as "gs:".

    An existing folder is fine: stock DCP leaves such folders behind, with checkpoints inside.
    """
    found = _MANGLED_URL.match(path) or re.match(rf"(?:{'|'.join(_CLOUDS)}):[^/]*", path)
    if found and not os.path.isdir(os.path.expanduser(found[0])):
        raise UsageError(
            "this is a local path with the remains of a URL in it; pass the URL as it is, as in "
            "gs://bucket/run, and not through abspath or resolve"
        )


def _locate_url(text: str, *, has_lost_a_slash: bool) -> Location:
    """The Location of a URL. `has_lost_a_slash` allows for one that has passed through pathlib."""
    found = _SCHEME.match(text)
    assert found
    scheme, slashes, rest = found[1].lower(), found[2], text[found.end() :]
    if slashes == "/" and not has_lost_a_slash:  # pathlib turns gs://bucket into gs:/bucket
        raise UsageError(
            f"a URL has two slashes; start it with {scheme}://, or a local path with ./"
        )
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", rest):
        raise UsageError("a URL must be UTF-8, with no line break or other control character")
    text = f"{scheme}://{slashes[2:]}{rest}"
    if scheme not in _CLOUDS:
        shown = without_secrets(text.removesuffix("/") if rest else text).encode()
        return Location(typed=shown, resolved=shown, url=Url(text=text, scheme=scheme))

    cloud = _CLOUDS[scheme]
    bucket, _, key = (slashes[2:] + rest).partition("/")
    if re.match(r"[^/]*:.*@", rest) or is_signed(rest):
        raise UsageError(
            f"credentials do not go in this URL; pass them in {option_names().storage_options}"
        )
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or not bucket.strip("."):
        raise UsageError(f"'{bucket}' is not the name of a bucket; write {cloud}://bucket/path")
    key = posixpath.normpath(key.lstrip("/"))
    if key.partition("/")[0] == "..":
        raise UsageError("the URL leads out of its bucket; leave out the '..'")
    key = "" if key == "." else key
    shown = f"{cloud}://{bucket}/{key}".rstrip("/").encode()
    url = Url(text=text, scheme=scheme, cloud=cloud, bucket=bucket, key=key)
    return Location(typed=shown, resolved=shown, url=url)
