"""Sends a request through the application's SDK client. The SDKs are its own, so none is imported first.

An SDK's `create` walks and encodes the whole history on the event loop, which costs many times the rest of a
call. So a plain client is handed the ready body, through its public `post`; it keeps its credentials, retries
and errors. Whatever needs to see the arguments goes through `create`: a cloud's client, middleware, a tracer.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from pkgutil import resolve_name
from types import MethodType
from typing import Any

import msgspec

from ebbtide_actors.model.message import Json

from ..formats.base import Format, Sdk
from ..formats.normalize import decoded
from .request import Request

Send = Callable[[Request], Awaitable[Any]]

_SDKS = ("anthropic", "openai", "google")
_GOOGLE_OPTIONS = ("http_options", "automatic_function_calling")
_POST_OPTIONS = {"extra_headers": "headers", "extra_query": "params", "timeout": "timeout"}


def sender(client: Any, format: Format, stream: bool) -> Send:
    """Raises `TypeError` for a client that would block, or that speaks another format."""
    sdk, owner = format.sdk, getattr(client, "__self__", client)
    classes = [kind for kind in type(owner).__mro__ if _package(kind) in _SDKS]
    if classes and not any(kind.__name__.startswith("Async") for kind in classes):
        hint = "its .aio" if hasattr(client, "aio") else f"an async one, such as {sdk.client}"
        raise TypeError(f"client: a {type(owner).__name__} would block the event loop; pass {hint}")
    if callable(client):
        return lambda request: _awaitable(client(**request.params))
    is_foreign = classes and _package(classes[-1]) != sdk.package
    if is_foreign or not hasattr(client, sdk.resource.partition(".")[0]):
        raise TypeError(
            f"client: the {format.name} format needs {sdk.client} or an async callable, "
            f"not a {type(client).__name__}"
        )
    if not sdk.path:
        return partial(_generate, client, stream)
    return partial(_post if _is_plain(client, sdk) else _create, client, format, stream)


def _package(item: Any) -> str:
    return str(item.__module__).partition(".")[0]


def _awaitable(result: Any) -> Awaitable[Any]:
    if not inspect.isawaitable(result):
        raise TypeError(f"client: must be async, but calling it gave a {type(result).__name__}")
    return result


def _is_plain(client: Any, sdk: Sdk) -> bool:
    if f"{_package(type(client))}.{type(client).__name__}" != sdk.client or getattr(
        client, "middleware", None
    ):
        return False
    create = attrgetter(sdk.resource)(client).create
    return _is_the_sdks(create, sdk.package) and "content" in _keywords(client.post.__func__)


def _is_the_sdks(method: Any, package: str) -> bool:
    """A wrapper copies the names of what it wraps, but not its globals."""
    origin = getattr(method, "__globals__", {}).get("__name__", "")
    return type(method) is MethodType and origin.startswith(f"{package}.")


async def _post(client: Any, format: Format, stream: bool, request: Request) -> Any:
    sdk, fields = format.sdk, request._payload.fields
    given = {key for key in format.transport_keys if fields.get(key) is not None} - {"extra_body"}
    if given - {*_POST_OPTIONS, "betas"} or ("betas" in given and "extra_headers" in given):
        return await _create(client, format, stream, request)
    options = sdk.options | {_POST_OPTIONS[key]: fields[key] for key in given & _POST_OPTIONS.keys()}
    if "betas" in given:
        options["headers"] = {"anthropic-beta": ",".join(fields["betas"])}
    post = partial(client.post, sdk.path, content=request.body, options=options)
    if not stream:
        return decoded(await post(cast_to=bytes))
    event = sdk.beta_event if "betas" in given else sdk.event
    return await post(cast_to=object, stream=True, stream_cls=_stream_class(sdk.package, event))


@cache
def _stream_class(package: str, event: str) -> Any:
    return resolve_name(f"{package}.AsyncStream")[resolve_name(event)]


async def _create(client: Any, format: Format, stream: bool, request: Request) -> Any:
    params, resource = request.params, attrgetter(format.sdk.resource)
    create = resource(client).create
    if format.sdk.beta_event and _unknown(params, create):
        create = resource(client.beta).create
    if unknown := {key: params.pop(key) for key in _unknown(params, create)}:
        params["extra_body"] = unknown | (params.get("extra_body") or {})
    return await _awaitable(create(**params))


def _unknown(params: Json, create: Callable[..., Any]) -> list[str]:
    known = _keywords(inspect.unwrap(getattr(create, "__func__", create)))
    return [key for key in params if known and key not in known]


@cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    """Empty if it takes any."""
    parameters = inspect.signature(function).parameters
    return frozenset(() if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else parameters)


async def _generate(client: Any, stream: bool, request: Request) -> Any:
    """Google's SDK takes no bytes, but it puts `extra_body` into the request unchecked."""
    generate = client.models.generate_content_stream if stream else client.models.generate_content
    payload, config = request._payload, request._payload.fields["config"]
    if (
        not _is_the_sdks(generate, "google")
        or _has_extra_body(client)
        or not config.keys().isdisjoint(_GOOGLE_OPTIONS)
    ):
        return await _awaitable(generate(**request.params))
    unchecked = {"extra_body": {payload.key: payload.messages.items}}
    config = msgspec.to_builtins(config) | {
        "http_options": unchecked,
        "automatic_function_calling": {"disable": True},
    }
    return await generate(model=payload.fields["model"], contents="-", config=config)


def _has_extra_body(client: Any) -> bool:
    """A request's own would replace it."""
    with suppress(AttributeError):
        return bool(client.models._api_client._http_options.extra_body)
    return True
