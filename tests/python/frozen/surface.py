"""Spells out what a program can rely on, a line for each name."""

import inspect
from pathlib import Path

_PROTOCOLS = {"__array__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__"}


def pinned(name):
    return Path(__file__).with_name(name).read_text().splitlines()


def signature(function):
    found = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(name, kind, instance=None):
    """The public members of a class, but for those from Python's or a framework's classes."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shardkeep")]
    names = {n for base in ours for n in vars(base)} | set(getattr(instance, "__dict__", ()))
    for member in sorted(n for n in names if not n.startswith("_") or n in _PROTOCOLS):
        found = getattr(kind, member, None)
        yield f"{name}.{member}{signature(found) if inspect.isfunction(found) else ''}"


def names_in(module, names, instances=()):
    for name in names:
        thing, name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(thing):
            yield from names_in(thing, [one for one in thing.__all__ if one != "LayoutMap"])
            continue
        if not inspect.isclass(thing):
            yield name + signature(thing)
            continue
        if issubclass(thing, Exception):
            yield f"{name} is an Exception"
            continue
        yield name + signature(thing)
        yield from members(name, thing, next((x for x in instances if type(x) is thing), None))


def flags_of(verb, parser):
    for action in parser._actions:
        if action.dest == "verb":
            continue
        words = [verb, *(action.option_strings or [action.metavar or action.dest])]
        if action.nargs is not None:
            words.append(f"takes={action.nargs}")
        if action.choices:
            words.append("of=" + ",".join(action.choices))
        if action.default and action.dest != "help":
            words.append(f"default={action.default}")
        yield " ".join(words + ["required"] * bool(action.required and action.option_strings))
