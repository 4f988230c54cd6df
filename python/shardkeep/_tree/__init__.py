"""Python objects as the flat tree that the core works on, and back.

`tree` flattens a state, asking `classify` what each object is. `result` builds what a load returns.
`values` pickles whatever is neither a tensor nor a container, and `decoder` unpickles it safely.
The other modules each know one kind of object.

Nothing here imports a framework that the program has not, except to unpickle its objects.
"""
