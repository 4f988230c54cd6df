"""All that is particular to torch_xla.

The rest of the package calls only hooks.py. arrays.py and block_sums.py are the adapter for XLA
tensors. manager.py and planners.py are the stand-ins that `shardkeep.xla` exports.
"""
