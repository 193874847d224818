"""The public names of the package, and the ways in which each may be called."""

import importlib
import inspect
from inspect import Parameter

# Python 3.11 has no names for the buffer protocol, and only Python itself calls the others.
UNGUARDED = {"__buffer__", "__release_buffer__", "__annotate_func__", "__setstate__"}


def describe():
    modules = map(importlib.import_module, ("tstage", "tstage.torch"))
    return {
        fact
        for module in modules
        for name in module.__all__
        for fact in facts_of(f"{module.__name__}.{name}", getattr(module, name))
    }


def facts_of(path, thing):
    if inspect.isclass(thing):
        return set(class_facts(path, thing))
    return set(call_facts(path, parameters_of(thing))) if callable(thing) else {path}


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "tstage"


def class_facts(path, cls):
    """What it inherits from torch or the standard library is covered by naming that base."""
    yield f"{path} is a class"
    ours = [base for base in cls.__mro__ if base is cls or is_ours(base)]
    foreign = [base for base in cls.__mro__ if base not in ours]
    for base in {base for each in ours for base in each.__bases__} - {object}:
        if not base.__name__.startswith("_") and not base.__module__.startswith("tstage._"):
            yield f"{path} derives from {base.__module__.partition('.')[0]}.{base.__name__}"
    if any("__init__" in vars(base) for base in ours):
        yield from call_facts(path, parameters_of(cls.__init__)[1:])

    for name in set(dir(cls)).difference(UNGUARDED, *map(dir, foreign)):
        member = getattr(cls, name)
        if not name.startswith("_") or (name.endswith("__") and inspect.isroutine(member)):
            yield from member_facts(f"{path}.{name}", member)


def member_facts(path, member):
    if not inspect.isroutine(member):
        yield f"{path} is an attribute"
    elif path.endswith("__"):
        yield f"{path} is a method"  # whose parameters its protocol dictates
    else:
        yield from call_facts(path, [p for p in parameters_of(member) if p.name != "self"])


def parameters_of(function):
    return list(inspect.signature(function).parameters.values())


def call_facts(path, parameters):
    """Each number of positional arguments that makes a whole call, and each default."""
    kinds = {p.kind for p in parameters}
    positional = [p for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    words = ["_" if p.kind == Parameter.POSITIONAL_ONLY else p.name for p in positional]
    keywords = [p for p in parameters if p.kind == Parameter.KEYWORD_ONLY]
    needed = sorted(f"{p.name}=..." for p in keywords if p.default is Parameter.empty)
    for count in range(sum(p.default is Parameter.empty for p in positional), len(words) + 1):
        yield f"{path}({', '.join(words[:count] + needed)})"
    for p in positional + keywords:
        if p.default is not Parameter.empty:
            yield f"{path} has the default {p.name}={p.default!r}"
    if Parameter.VAR_POSITIONAL in kinds:
        yield f"{path} takes any further arguments"
    if Parameter.VAR_KEYWORD in kinds:
        yield f"{path} takes any further keywords"
