"""Loading: `load` fills a state from a checkpoint, and `open` reads single entries."""
