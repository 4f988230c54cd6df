"""The Store for a path. The core decides what to ask of a URL; these clients only ask it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._errors import CheckpointError
from shardkeep._runtime.advice import option_names
from shardkeep._runtime.paths import Location
from shardkeep._storage import (
    obstore_threads as obstore_threads,
)  # it watches from the first import on

StorageOptions: TypeAlias = Mapping[str, Any] | None


def open_store(location: Location, options: StorageOptions = None) -> _core.Store:
    """Makes no request yet."""
    if options is not None and not (
        isinstance(options, Mapping) and all(isinstance(key, str) for key in options)
    ):
        raise CheckpointError(
            f"{option_names().storage_options} must be a dict from names to values"
        )
    url = location.url
    if url is None:  # options are no error, so that the path is all that changes
        return _core.Store.directory(location.resolved)
    if url.cloud and not url.through_fsspec:
        from shardkeep._storage.obstore import ObstoreClient

        return _core.Store.remote(location.resolved, ObstoreClient(url, dict(options or {})))
    from shardkeep._storage.fsspec import FsspecClient

    return _core.Store.remote(location.resolved, FsspecClient(url, dict(options or {})))
