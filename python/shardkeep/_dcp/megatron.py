"""All that is particular to Megatron-Core's `dist_checkpointing`. It never imports Megatron.

Megatron's integrity check hashes the files at the top of a directory into a list, and later
compares each file that the list names. shardkeep's data files lie one level down, so they are added
to the list. Stock Megatron then checks them too.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from shardkeep._dcp import routing, settings
from shardkeep._dcp.errors import as_dcp_errors

PACKAGE = "megatron.core.dist_checkpointing"

# The modules that have a CachedMetadataFileSystemReader: Megatron's own, and its successor.
_READER_MODULES = (
    f"{PACKAGE}.strategies.cached_metadata_filesystem_reader",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.cached_metadata_filesystem_reader",
)
# Megatron's `serialization` module has one of these if its save begins by writing common.pt.
_COMMON_FILE_WRITERS = ("get_default_save_common_strategy", "save_common")
_HASH_LIST = "integrity.json"
_DATA_FILES = "data.*/*.distcp"
_HASH_BUFFER_BYTES = 1 << 20


def caching_readers() -> list[type]:
    """Megatron's readers that only add a cache of the index, so that shardkeep can stand in."""
    modules = map(sys.modules.get, _READER_MODULES)
    kinds = (getattr(module, "CachedMetadataFileSystemReader", None) for module in modules)
    return [kind for kind in kinds if kind and kind.read_data is FileSystemReader.read_data]


def replacements() -> list[tuple[Any, Callable[..., Any]]]:
    """Each function of the imported Megatron that install() replaces, and what it calls instead."""
    validation = sys.modules.get(f"{PACKAGE}.validation")
    serialization = sys.modules.get(f"{PACKAGE}.serialization")
    wanted: list[tuple[Any, str, Callable[..., Any]]] = [
        (validation, "save_integrity_manifest", _write_hash_list),
        (validation, "_verify_integrity_manifest_impl", _verify_hash_list),
    ]
    if any(hasattr(serialization, name) for name in _COMMON_FILE_WRITERS):
        wanted.append((serialization, "save", _save_unless_strict))
    found = [(getattr(module, name, None), ours) for module, name, ours in wanted]
    return [(theirs, functools.partial(ours, theirs)) for theirs, ours in found if theirs]


def _write_hash_list(original: Callable[..., None], checkpoint_dir: Any) -> None:
    """Lets Megatron write its list of hashes, and adds shardkeep's data files. Runs on rank 0."""
    original(checkpoint_dir)
    directory = Path(str(checkpoint_dir))
    if files := sorted(directory.glob(_DATA_FILES)):
        hashes = json.loads((directory / _HASH_LIST).read_text())
        for file in files:
            hashes["files"][str(file.relative_to(directory))] = _hash(file, hashes["algorithm"])
        (directory / _HASH_LIST).write_text(json.dumps(hashes, indent=2))


def _hash(file: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm)
    with file.open("rb") as stream:
        while block := stream.read(_HASH_BUFFER_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _verify_hash_list(original: Callable[..., None], checkpoint_dir: Any) -> None:
    """Lets Megatron check its list of hashes, and refuses a list that leaves out a data file.

    Runs on rank 0. The error is Megatron's, as only that kind is passed on to the other ranks.
    """
    original(checkpoint_dir)
    directory = Path(str(checkpoint_dir))
    if not any(directory.glob(_DATA_FILES)):
        return
    refusal = sys.modules[f"{PACKAGE}.core"].CheckpointingException
    # The index tells the checkpoint's files from those that another save has left behind.
    try:
        places = FileSystemReader(directory).read_metadata().storage_data.values()
    except Exception as error:
        raise refusal(f"shardkeep: cannot read the index of {directory}: {error}") from error
    listed = json.loads((directory / _HASH_LIST).read_text())["files"]
    if unlisted := sorted({place.relative_path for place in places} - listed.keys()):
        raise refusal(
            f"shardkeep: {directory / _HASH_LIST} has no hash of {len(unlisted)} data file(s), "
            f"such as {unlisted[0]}, so it cannot vouch for them; load without verify_integrity, "
            "as shardkeep checks all that it reads against checksums of its own"
        )


def _save_unless_strict(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The save of an older Megatron, which install(strict=True) refuses before it begins.

    It overwrites common.pt before it sets up its writer. A refusal only then would leave the new
    iteration number beside an earlier checkpoint's weights.
    """
    if settings.current.is_strict:
        with as_dcp_errors():
            routing.announce_stock("save", "this version of Megatron, which writes its own files")
    return original(*arguments, **options)
