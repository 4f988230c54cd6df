"""The figures of a save or load, and its line in the log."""

import logging
from dataclasses import dataclass, field

log = logging.getLogger("shardkeep")


@dataclass(kw_only=True)
class Figures:
    """What is known of every save and load.

    Attributes:
        path: Where the checkpoint was saved or loaded.
        bytes: The bytes of data files that all ranks wrote or read. A second copy does not count.
        stall: Seconds for which the call held up this rank's caller.
        duration: Seconds from the call to its end, on this rank.
        slowest_rank: The rank of the group that took longest over its own bytes.
        phases: This rank's seconds in each phase of the call, such as "writing data", in order.
    """

    path: str = ""
    bytes: int = 0
    stall: float = 0.0
    duration: float = 0.0
    slowest_rank: int = 0
    phases: dict[str, float] = field(default_factory=dict)


@dataclass
class SaveReport(Figures):
    """What a save returns: `path`, `bytes`, `stall`, `duration`, `slowest_rank` and `phases`.

    Attributes:
        reused_bytes: What a Manager's step has taken over from earlier steps, second copies
            included. It was not written, and is not in `bytes`.
    """

    __module__ = "shardkeep"

    reused_bytes: int = field(default=0, kw_only=True)


@dataclass
class LoadReport(Figures):
    """Passed to `load` as `report=`, it receives the figures of a SaveReport, and unmatched names.

    The names are the dotted names of all ranks together, and so are the same on each rank.

    Attributes:
        missing: What `into` has and the checkpoint lacks. It was left as it was.
        unexpected: What the checkpoint has and no rank asked for.
        skipped: The PerRank state that per_rank="skip" has left as it was.
        unverified_bytes: What was read of another program's checkpoint and could not be checked, as
            it has no checksum, or one that covers far more than was read.
        shared_bytes: What ranks have got from others that read it for them. It is not in `bytes`.
    """

    __module__ = "shardkeep"

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list, kw_only=True)
    unverified_bytes: int = field(default=0, kw_only=True)
    shared_bytes: int = field(default=0, kw_only=True)


def write_line(figures: Figures, rank: int) -> None:
    """Logs a call's figures: at INFO on rank 0, so that a job logs them once, and else at DEBUG."""
    log.log(
        logging.INFO if rank == 0 else logging.DEBUG,
        "%s %s: %d bytes, stall %.3f s, duration %.3f s, slowest rank %d",
        "saved" if isinstance(figures, SaveReport) else "loaded",
        figures.path,
        figures.bytes,
        figures.stall,
        figures.duration,
        figures.slowest_rank,
    )
