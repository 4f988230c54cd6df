"""The stand-ins for the calls of torch.distributed.checkpoint (DCP), on shardkeep's engine.

"Stock" means torch's own implementation. A call enters through api.py, either from `shardkeep.dcp`
or because `install` has patched torch. saving.py or loading.py then takes one of three routes:

- With a planner that shardkeep knows, the state is saved or loaded directly.
- With a planner of the user's, save_planner.py or load_planner.py runs its hooks.
- A call that shardkeep cannot make, such as one with a writer of the user's, goes to stock.

driven_writers.py notices the saves that make no such call, and megatron.py has what Megatron needs.
"""
