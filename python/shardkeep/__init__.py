"""Sharded checkpoints that always load.

A save that returns can be loaded, bit for bit, on any layout. A save that does not return leaves
a whole checkpoint behind: the previous one or the new one.
"""

from shardkeep import _core, maps
from shardkeep._dcp.install import install, uninstall
from shardkeep._errors import (
    CheckpointError,
    ConflictError,
    DamagedError,
    MismatchError,
    NotFoundError,
    StorageError,
    TimedOutError,
    UnsupportedError,
    UntrustedError,
    UsageError,
)
from shardkeep._huggingface.export import async_export, export
from shardkeep._load.api import load
from shardkeep._load.reader import open
from shardkeep._manager.api import Manager, Restored, StepInfo
from shardkeep._runtime.advice import PYTHON_ADVICE as _PYTHON_ADVICE
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._runtime.progress import Progress
from shardkeep._runtime.reports import LoadReport, SaveReport
from shardkeep._save.api import async_save, save
from shardkeep._tools.average import average
from shardkeep._tools.convert import ConvertReport, convert
from shardkeep._trainers import attach
from shardkeep._tree.markers import PerRank, Sharded

__version__: str = _core.VERSION
_core.set_advice(_PYTHON_ADVICE)

__all__ = [
    "CheckpointError",
    "ConflictError",
    "ConvertReport",
    "DamagedError",
    "LoadReport",
    "Manager",
    "MismatchError",
    "NotFoundError",
    "PendingSave",
    "PerRank",
    "Progress",
    "Restored",
    "SaveReport",
    "Sharded",
    "StepInfo",
    "StorageError",
    "TimedOutError",
    "UnsupportedError",
    "UntrustedError",
    "UsageError",
    "async_export",
    "async_save",
    "attach",
    "average",
    "convert",
    "export",
    "install",
    "load",
    "maps",
    "open",
    "save",
    "uninstall",
]
