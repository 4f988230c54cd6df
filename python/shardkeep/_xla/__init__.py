"""All that is particular to torch_xla.

The rest of the package calls only hooks.py. arrays.py and block_sums.py are the adapter for XLA
tensors. manager.py and planners.py are the stand-ins that `shardkeep.xla` exports.
"""

from typing import Any


def has_address(tensor: Any) -> bool:
    """False for an XLA tensor. Its data has no address, and each slice of it would be compiled."""
    return not tensor.is_xla
