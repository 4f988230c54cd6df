"""Loading: `load` fills a state from a checkpoint, and `open` reads single entries.

The steps of a load are in core/load/load.cc. `request` turns the caller's arguments into an
`operation`, which the core calls back at each step, and `leaves` receives the data.
"""
