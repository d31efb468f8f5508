"""Containers that notice being changed.

Requests share their rendered messages, which is why a step does not cost the length of the conversation.
Callers and SDKs may still edit a request: that breaks the seal, and the next request is rendered afresh.
"""

from collections.abc import Callable
from typing import Any


class Seal:
    __slots__ = ("broken",)

    def __init__(self) -> None:
        self.broken = False


class _Dict(dict[str, Any]):
    __slots__ = ("seal",)
    seal: Seal

    def __reduce_ex__(self, protocol: Any) -> Any:  # copies and pickles are plain
        return dict, (dict(self),)


class _List(list[Any]):
    __slots__ = ("seal",)
    seal: Seal

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def _breaking(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        if seal := getattr(self, "seal", None):  # a library may build its own with type(value)(...)
            seal.broken = True
        return method(self, *args, **kwargs)

    return change


for _kind, _base, _names in (
    (_Dict, dict, "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update"),
    (
        _List,
        list,
        "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort",
    ),
):
    for _name in _names.split():
        setattr(_kind, _name, _breaking(getattr(_base, _name)))


def watched(value: Any, seal: Seal) -> Any:
    """A deep copy of a JSON value, under `seal`."""
    copy: _Dict | _List
    if isinstance(value, dict):
        copy = _Dict({key: item if type(item) is str else watched(item, seal) for key, item in value.items()})
    elif isinstance(value, list):
        copy = _List([watched(item, seal) for item in value])
    else:
        return value
    copy.seal = seal
    return copy
