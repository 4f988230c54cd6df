"""Sharded checkpoints that always load.

A save that returns can be loaded, bit for bit, on any layout. A save that does not return leaves
a whole checkpoint behind: the previous one or the new one.
"""

from shardkeep._convert import ConvertReport, convert
from shardkeep._errors import CheckpointError
from shardkeep._install import install, uninstall
from shardkeep._load import load
from shardkeep._manager import Manager, Restored, StepInfo
from shardkeep._markers import PerRank, Sharded
from shardkeep._open import open
from shardkeep._pending import PendingSave
from shardkeep._report import LoadReport, SaveReport
from shardkeep._save import async_save, save

__all__ = [
    "CheckpointError",
    "ConvertReport",
    "LoadReport",
    "Manager",
    "PendingSave",
    "PerRank",
    "Restored",
    "SaveReport",
    "Sharded",
    "StepInfo",
    "async_save",
    "convert",
    "install",
    "load",
    "open",
    "save",
    "uninstall",
]
