"""A conversation's settings, and what follows from them for the actors."""

import hashlib
from typing import Any

import msgspec
from msgspec import structs

from ebbtide_actors.model.errors import InvalidMessage, WindowTooSmall
from ebbtide_actors.model.message import Json, leaves
from ebbtide_actors.model.setup import CacheMode, CacheProfile, Counter, Setup
from ebbtide_actors.model.tags import quote
from ebbtide_actors.model.usage import CachePlan
from ebbtide_actors.ports import hash_settings

from ..assembler.render import Target
from ..assembler.wire import Wire
from ..formats import find_format
from ..formats.base import Format, Server, drop_markers
from ..formats.fields import as_json, objects
from ..formats.normalize import Malformed, measured, plain
from ..providers.catalog import UNKNOWN, find_provider, server_address, traits_of
from ..providers.prices import find_listing, find_window
from ..providers.rules import Rules, stated
from ..recall.tools import RECALL_NAMES, recall_tools
from ..stores.credentials import without_credentials
from .stored_settings import Settings, encode_settings

_DEFAULT_OUTPUT, _THINKING_OUTPUT = 4096, 20_000
_LONG_CALL_SECONDS = 3600
_REQUEST_FRAMING, _TOOL_FRAMING = 8, 8


class UnknownWindow(ValueError):
    pass


def checked(given: Settings) -> Settings:
    """Plain JSON throughout, without the caller's cache markers."""
    format = find_format(given.format)
    if not isinstance(given.model, str) or not given.model:
        raise ValueError("model must be a non-empty string")
    if given.window is not None and (not isinstance(given.window, int) or given.window <= 0):
        raise ValueError("window must be a positive number of tokens")
    system, tools = plain(given.system, "system"), plain(given.tools or [], "tools")
    options, resources = (
        plain(format.schemas_in(given.options or {}), "options"),
        plain(given.resources or {}, "resources"),
    )
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InvalidMessage("tools: must be a list of objects")
    if not isinstance(resources, dict) or not all(isinstance(text, str) for text in resources.values()):
        raise InvalidMessage("resources: must map names to text")
    if not isinstance(options, dict):
        raise InvalidMessage("options: must be an object")
    format.check_system(system)
    options = {
        key: value
        for key, value in format.flat_options(options).items()
        if key != "stream" and not (value is None and key in (*format.owned_keys, *format.output_keys))
    }
    if owned := [key for key in format.owned_keys if key in options]:
        raise InvalidMessage(f"options.{owned[0]}: ebbtide fills this in; it cannot be an option")
    drop_markers(system)
    drop_markers(tools)
    if not isinstance(given.rules, Rules | None):
        raise ValueError("rules must be an ebbtide.Rules")
    provider = given.provider and find_provider(given.provider, given.model, format.marks_blocks).name
    if given.provider and provider == UNKNOWN.name:  # its address, less anything that may be a credential
        provider = server_address(given.provider)
    return structs.replace(
        given, provider=provider, options=options, system=system, tools=tools, resources=resources
    )


def build_setup(settings: Settings, tokenizer: str, count: Counter) -> tuple[Setup, Wire]:
    """Counts the prefix and may import the price list, so it runs off the loop."""
    format, model = find_format(settings.format), settings.model
    provider = find_provider(settings.provider, model, format.marks_blocks)
    server = settings.provider if provider is UNKNOWN and settings.provider != UNKNOWN.name else None
    traits, listing = traits_of(provider, model), find_listing(model, provider, server)
    demands = traits.demands.but(format.demands(traits) | stated(settings.rules))
    window = settings.window or find_window(model, provider, listing)
    if not window:
        raise UnknownWindow(f"the context window of the model {model!r} is unknown; pass window=")
    options = dict(settings.options)
    limits = [options[key] for key in format.output_keys if options.get(key) is not None]
    if not all(isinstance(limit, int) and limit >= 0 for limit in limits):
        raise InvalidMessage(f"options.{format.output_keys[0]}: must be a number of tokens")
    usual = _THINKING_OUTPUT if traits.always_thinks else _DEFAULT_OUTPUT
    reserve = max(limits, default=min(usual, max(1, window // 8)))
    if not limits and (required := format.required_output(options, reserve)):
        options[format.output_keys[0]] = reserve = required
        if required > (format.unstreamed_output or required):
            options.setdefault("timeout", _LONG_CALL_SECONDS)
    if reserve >= window:
        raise WindowTooSmall(f"the reserved output ({format.output_keys[0]})", reserve, window)

    tools, answers_recall, can_recall = _tools(format, settings, demands.max_tools)
    resources = "\n".join(
        quote("resource", text, name=name) for name, text in sorted(settings.resources.items())
    )
    system_text = "\n".join(leaves(settings.system))
    public_tools, stored = without_credentials(tools), encode_settings(settings)  # a token may rotate
    fingerprints = {
        "model": _fingerprint([provider.name, model, *filter(None, [stated(settings.rules)])]),
        "tools": _fingerprint(public_tools),
        "system": _fingerprint(settings.system),
        "resources": _fingerprint(resources),
        "options": _fingerprint([options.get(key) for key in format.cache_keys]),
    }
    text = options.get("text")
    if traits.binds_reasoning and isinstance(text, dict) and text.get("format"):  # it is bound too
        fingerprints["tools"] = _fingerprint([public_tools, text["format"]])
    content = _fingerprint([fingerprints[part] for part in ("tools", "system", "resources")])
    key = f"{provider.name}:{model}:{','.join(sorted(settings.resources))}:{content}"
    mode: CacheMode = "automatic" if provider.automatic_cache else "prefix"
    bought = format.cache_lifetime(options)
    profile = CacheProfile(mode, key, traits.cache_minimum, bought or provider.cache_lifetime)
    cache = format.cache_profile(profile, traits)
    names = frozenset(name for tool in tools for name in format.tool_names(tool))
    said = (
        settings.system
        if isinstance(settings.system, str)
        else "\n\n".join(str(b.get("text", "")) for b in objects(settings.system))
    )
    wire = Wire(
        Target(
            format,
            Server(traits, demands, names),
            f"{server or provider.name} {model}",
            resources,
            said,
            stated(settings.rules),
        ),
        model,
        count,
        system=settings.system,
        tools=tools,
        options=options,
        cache=CachePlan(cache.mode, cache.key, None, "summary"),
        listing=listing,
        answers_recall=answers_recall,
        buys_long_cache=bool(bought) and traits.breakpoints,
    )
    shapes = (options.get(key) for key in (*format.shaping_keys, "text", "output_config"))
    schemas = [shape for shape in shapes if isinstance(shape, dict)]
    setup = Setup(
        format=format.name,
        model=model,
        provider=provider.name,
        maker=traits.maker,
        policy=settings.policy,
        wire=wire,
        count=count,
        tokenizer=tokenizer,
        window=window,
        budget=min(window - reserve, traits.input_cap or window),
        reserve=reserve,
        may_shrink_reserve=not limits and "thinking" not in options,
        may_cut_silently=provider is UNKNOWN and traits.family == "other",
        ratio=traits.ratio,
        max_size=max(1, provider.max_size - measured([settings.system, tools, resources], "system")[1]),
        max_media=traits.max_media,
        prefix={
            "system": count(system_text) + _REQUEST_FRAMING,
            "tools": sum(count(as_json(tool)) + _TOOL_FRAMING for tool in (*tools, *schemas)),
            "resources": count(resources) + _REQUEST_FRAMING * bool(resources),
        },
        fingerprints=fingerprints,
        binds_reasoning=traits.binds_reasoning,
        needs_reasoning=traits.needs_reasoning(options.get("thinking")),
        forgets_reasoning=traits.forgets_reasoning,
        can_recall=can_recall,
        cache=cache,
        settings=stored,
        settings_hash=hash_settings(stored),
    )
    return setup, wire


def _tools(format: Format, settings: Settings, most: int) -> tuple[list[Json], bool, bool]:
    """The tools in a stable order; whether ebbtide answers the recall tools; whether the model has them."""
    tools = list[Json]()
    for position, tool in enumerate(settings.tools):
        try:
            tools += format.split_tool(tool)
        except Malformed as fault:
            raise fault.public(f"tools[{position}]") from None
    own = {name for tool in tools for name in format.tool_names(tool)}
    wanted = format.takes_functions(tools) if settings.recall is None else settings.recall
    offered = wanted and not own & RECALL_NAMES
    recall = [format.beside(tools, format.tool(**tool)) for tool in recall_tools()] if offered else []
    if len(tools) + len(recall) > most:
        ours = f", and ebbtide adds {len(recall)} unless you pass recall=False" if recall else ""
        raise InvalidMessage(f"tools: this server takes at most {most}; there are {len(tools)}{ours}")
    tools.sort(key=lambda tool: (format.tool_names(tool), as_json(without_credentials(tool))))
    return format.gathered_tools([*tools, *recall]), offered, offered or own >= RECALL_NAMES


def _fingerprint(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]
