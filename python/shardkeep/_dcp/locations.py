"""Finds where a DCP call saves or loads, and keeps the credentials that stock would use there."""

import dataclasses
import os
import sys
from typing import Any

from shardkeep._errors import UsageError
from shardkeep._runtime.paths import Location, is_url, locate
from shardkeep._runtime.secrets import without_secrets

# The names under which fsspec may have settings for a scheme. The other schemes are Google's.
_FSSPEC_NAMES = {"s3": ("s3", "s3a"), "s3a": ("s3", "s3a"), "az": ("az", "abfs", "abfss")}


def fsspec_class(name: str) -> Any:
    """DCP's FsspecWriter or FsspecReader. None unless the program has imported it."""
    return getattr(sys.modules.get("torch.distributed.checkpoint._fsspec_filesystem"), name, None)


def _file_system_of(storage: Any) -> Any:
    """The remote fsspec file system of a writer or reader, or None."""
    files = getattr(getattr(storage, "fs", None), "fs", None)
    # fsspec takes a URL in a Path for a local one.
    return None if type(files).__name__ == "LocalFileSystem" else files


def locate_as_stock(path: Any, storage: Any) -> Location:
    """The location of `path`, for a call with this writer or reader, or with None.

    Stock reaches every URL through fsspec. shardkeep does so too wherever fsspec may have other
    credentials than its own client would find, or its own client is not installed.
    """
    location = locate(path)
    url = location.url
    files = _file_system_of(storage)
    if url is None or (not url.cloud and files is None):
        return location
    from shardkeep._storage.obstore import is_available

    if files is not None:
        url = dataclasses.replace(url, through_fsspec=True, file_system=files)
    elif _fsspec_serves(url.scheme, only_if_configured=is_available(url.cloud)):
        url = dataclasses.replace(url, through_fsspec=True)
    return dataclasses.replace(location, url=url)


def _fsspec_serves(scheme: str, *, only_if_configured: bool) -> bool:
    """True if fsspec is installed with this scheme and, if that is asked, has settings for it."""
    try:
        import fsspec.config

        names = _FSSPEC_NAMES.get(scheme, ("gs", "gcs"))
        if only_if_configured and not any(map(fsspec.config.conf.get, names)):
            return False
        fsspec.get_filesystem_class(scheme)
    except ImportError:
        return False
    return True


def point_at(storage: Any, checkpoint_id: Any) -> None:
    """Points a writer or reader at a checkpoint, as its `reset` method does.

    Given a URL, `reset` makes a new fsspec file system, without the old one's credentials. So it
    gets the URL only if that names another server.
    """
    files = _file_system_of(storage)
    if files is not None and (url := locate(checkpoint_id).url) is not None:
        old, new = (text.rpartition("://")[0] for text in (str(storage.path), url.text))
        server_of = files._get_kwargs_from_urls
        is_same = old == new and server_of(str(storage.path)) == server_of(url.text)
        storage.path, checkpoint_id = url.text, None if is_same else url.text
    storage.reset(checkpoint_id)


def without_credentials(path: Any) -> Any:
    """The path for a StorageMeta, which is stored and which a caller may log."""
    return os.fsdecode(locate(path).resolved) if is_url(path) else path


def require_fit_for_stock(storage: Any, checkpoint_id: Any) -> None:
    """Raises if stock would take a URL for a local path, and so make a folder called gs: for it."""
    path = checkpoint_id or getattr(storage, "path", None)
    is_plain = type(getattr(storage, "fs", None)).__module__.endswith("checkpoint.filesystem")
    if not isinstance(path, (str, os.PathLike)) or not is_url(path):
        return
    if is_plain or (storage is None and "://" not in str(path)):
        raise UsageError(
            f"only stock DCP can make this call, and it would take {without_secrets(str(path))} "
            "for a local folder; pass the URL as a str in checkpoint_id=, with no writer or "
            "reader, or use an FsspecWriter or FsspecReader"
        )
