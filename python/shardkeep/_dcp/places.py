"""Where a DCP call saves or loads, and as whom."""

import dataclasses
import os
import sys
from typing import Any

from shardkeep._errors import CheckpointError
from shardkeep._runtime.paths import Location, is_url, locate
from shardkeep._runtime.secrets import without_secrets


def fsspec_class(name: str) -> Any:
    """None unless the program has imported it, which takes fsspec."""
    return getattr(sys.modules.get("torch.distributed.checkpoint._fsspec_filesystem"), name, None)


def _file_system_of(storage: Any) -> Any:
    files = getattr(getattr(storage, "fs", None), "fs", None)
    # fsspec takes a URL in a Path for a local one.
    return None if type(files).__name__ == "LocalFileSystem" else files


def locate_as_stock(path: Any, storage: Any) -> Location:
    """Stock reaches a URL through fsspec. So do we, if that could mean another identity."""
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
    try:
        import fsspec.config

        names = {"s3": ("s3", "s3a"), "s3a": ("s3", "s3a"), "az": ("az", "abfs", "abfss")}
        if only_if_configured and not any(
            map(fsspec.config.conf.get, names.get(scheme, ("gs", "gcs")))
        ):
            return False
        fsspec.get_filesystem_class(scheme)
    except ImportError:
        return False
    return True


def point_at(storage: Any, checkpoint_id: Any) -> None:
    """As `reset`, which would make an fsspec writer or reader forget its credentials."""
    files = _file_system_of(storage)
    if files is not None and (url := locate(checkpoint_id).url) is not None:
        old, new = (text.rpartition("://")[0] for text in (str(storage.path), url.text))
        server_of = files._get_kwargs_from_urls
        is_same = old == new and server_of(str(storage.path)) == server_of(url.text)
        storage.path, checkpoint_id = url.text, None if is_same else url.text
    storage.reset(checkpoint_id)


def shown(path: Any) -> Any:
    """For the StorageMeta that a caller may log."""
    return os.fsdecode(locate(path).resolved) if is_url(path) else path


def require_fit_for_stock(storage: Any, checkpoint_id: Any) -> None:
    """Stock's plain writer takes a URL for a local path, and makes a folder called gs: for it."""
    path = checkpoint_id or getattr(storage, "path", None)
    is_plain = type(getattr(storage, "fs", None)).__module__.endswith("checkpoint.filesystem")
    if not isinstance(path, (str, os.PathLike)) or not is_url(path):
        return
    if is_plain or (storage is None and "://" not in str(path)):
        raise CheckpointError(
            f"only stock DCP can make this call, and it would take {without_secrets(str(path))} "
            "for a local folder; pass the URL as a str in checkpoint_id=, with no writer or "
            "reader, or use an FsspecWriter or FsspecReader"
        )
