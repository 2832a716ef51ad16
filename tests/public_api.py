"""Finds every public function, class, method and property, by following what the package exports and returns."""

import inspect
import re
import sys
from functools import cache, cached_property

import pytest_circuitlens

PACKAGE = pytest_circuitlens.__name__


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(PACKAGE)


def function_of(member):
    """The plain function behind a method or a property, or None for anything else."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    member = getattr(member, "__func__", member)
    return member if callable(member) and inspect.isfunction(inspect.unwrap(member)) else None


def members_of(cls):
    """The public methods and properties of a class, with those that it inherits from our own classes."""
    found = {
        name: member for base in reversed(cls.__mro__) if is_ours(base) for name, member in vars(base).items()
    }
    return {name: member for name, member in found.items() if name[0] != "_" and function_of(member)}


def _exported(module, prefix=""):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from _exported(thing, f"{name}.")
        elif is_ours(thing) and (inspect.isclass(thing) or function_of(thing)):
            yield prefix + name, thing


def _returned_by(thing):
    """Our classes that are named by a function's return type, or by a class's methods and bases."""
    if inspect.isclass(thing):
        annotations = getattr(thing, "__orig_bases__", ())  # as in tuple[Verdict, ...]
        for member in (*members_of(thing).values(), vars(thing).get("__getitem__")):
            if function := function_of(member):
                yield from _returned_by(function)
    else:
        annotations = [thing.__annotations__.get("return", "")]
    for name in re.findall(r"\b[A-Z]\w+", str(annotations)):
        found = getattr(sys.modules[thing.__module__], name, None)
        if inspect.isclass(found) and is_ours(found):
            yield found


@cache
def public_objects():
    """Each public function and class, by the name under which a user meets it."""
    found = dict(_exported(pytest_circuitlens))
    waiting = list(found.values())
    while waiting:
        for cls in _returned_by(waiting.pop()):
            if not any(inspect.isclass(known) and issubclass(known, cls) for known in found.values()):
                found[cls.__name__] = cls
                waiting.append(cls)
    return found
