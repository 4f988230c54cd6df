"""torch optimizers, whose state is saved and matched by the names of their parameters.

torch keys an optimizer's moments by position, which changes with the layout. So `saving` replaces
each position with a name from `names`, and `loading` pairs those names with the live parameters.
`groups` carries the groups' options along, `moments` records how each tensor was sharded, and
`positions` guards the state that cannot be renamed. _tree/live_optimizer.py reads the optimizers.
"""
