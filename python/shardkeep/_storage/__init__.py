"""Opens the core's Store for a path or a URL.

For a URL, the core decides which requests to make and which to repeat. A `Client` makes each single
attempt: obstore.py for gs://, s3:// and az://, and fsspec.py for all others.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._errors import UsageError
from shardkeep._runtime.advice import option_names
from shardkeep._runtime.paths import Location

# Imported for its effect: it has to see every fork from now on.
from shardkeep._storage import obstore_threads as obstore_threads

StorageOptions: TypeAlias = Mapping[str, Any] | None


def open_store(location: Location, options: StorageOptions = None) -> _core.Store:
    """The Store for a location. No request is made yet."""
    if options is not None and not (
        isinstance(options, Mapping) and all(isinstance(key, str) for key in options)
    ):
        raise UsageError(f"{option_names().storage_options} must be a dict from names to values")
    url = location.url
    if url is None:  # options are ignored, so that a job can switch by changing its path alone
        return _core.Store.directory(location.resolved)
    if url.cloud and not url.through_fsspec:
        from shardkeep._storage.obstore import ObstoreClient

        return _core.Store.remote(location.resolved, ObstoreClient(url, dict(options or {})))
    from shardkeep._storage.fsspec import FsspecClient

    return _core.Store.remote(location.resolved, FsspecClient(url, dict(options or {})))
