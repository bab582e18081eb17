"""`@tt.aggregate`: classes whose instances hold tiles and constants in a kernel."""

from __future__ import annotations

import inspect
import operator
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

from torch_tiles.errors import CompilationError
from torch_tiles.language.function import DSLFunction


class Aggregate(tuple[Any, ...]):
    """A tuple of the fields, which is how loops, branches and calls pass it along."""

    _fields: tuple[str, ...]
    _declaration: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Aggregate:
        if cls._declaration.__init__ is object.__init__:
            parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in cls._fields]
            fields = inspect.Signature(parameters).bind(*args, **kwargs).arguments
        else:
            cls._declaration.__init__(draft := SimpleNamespace(), *args, **kwargs)
            fields = vars(draft)
        if fields.keys() != set(cls._fields):
            message = f"{cls.__name__}.__init__ sets {list(fields)}, but its fields are {list(cls._fields)}"
            raise CompilationError(message, hint="set each annotated field, and no other")
        return cls._make(fields[name] for name in cls._fields)

    @classmethod
    def _make(cls, values: Any) -> Aggregate:
        return tuple.__new__(cls, values)


def _as_member(value: object) -> object:
    """Kernel functions do not bind themselves, since Dynamo cannot trace a kernel that is a descriptor."""
    return property(partial(MethodType, value)) if isinstance(value, DSLFunction) else value


def aggregate(cls: type) -> type:
    """Make a class usable in kernels. Its annotations name its fields, which never change; methods are `@tt.jit`."""
    fields = tuple(inspect.get_annotations(cls))
    members = {name: _as_member(value) for name, value in vars(cls).items() if not name.startswith("__")}
    members |= {name: property(operator.itemgetter(place)) for place, name in enumerate(fields)}
    members |= {"_fields": fields, "_declaration": cls, "__module__": cls.__module__, "__doc__": cls.__doc__}
    return type(cls.__name__, (Aggregate,), members)
