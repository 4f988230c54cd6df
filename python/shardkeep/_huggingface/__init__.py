"""All that is particular to the models of Hugging Face's transformers and peft.

A model's folder may have other names and shapes than the model in memory. shardkeep keeps no table
of those. It runs the installed transformers' own conversion rules on tensors that hold no data
(`tracing`), and so gets a layout map for the core. `outline` makes the stand-in of the model that
those rules are run on. `loading` is the way in, and `record` and `export` are the way out.

Only `find`, `hub` and `export` can be imported without transformers.
"""
