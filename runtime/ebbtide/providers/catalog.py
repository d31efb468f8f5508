"""What each provider and model accepts, caches and counts."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from .rules import STRICTEST, Demands

_MB = 1_000_000
Family = Literal["claude", "gpt", "gemini", "other"]


class Provider(Struct, frozen=True, kw_only=True):
    name: str
    aliases: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    models: str = "$^"  # model names that imply it
    price_id: str | None = None
    automatic_cache: bool = True
    markers: bool = False  # takes cache_control, in the anthropic format
    offers_hour: bool = False
    cache_key: bool = False  # takes prompt_cache_key, in the OpenAI formats
    breakpoints: bool = False  # takes prompt_cache_breakpoint, on models that do
    cache_lifetime: float | None = None
    max_size: int = 30 * _MB
    rejects: tuple[str, ...] = ()  # options that are left out
    forces: dict[str, bool] = {}  # options that are always set
    rules: dict[str, Any] = {}  # fields of `Demands`
    windows: tuple[
        tuple[str, int], ...
    ] = ()  # by a pattern for a model's name, where the price list has none


_OPENAI_RULES = {"max_tools": 128, "max_calls": 128, "max_picture_bytes": 26 * _MB}
_CLAUDE_RULES = {"max_picture_side": 8_000, "max_picture_bytes": 10 << 20, "crowd": (20, 2_000)}
_CLAUDE_ON_A_CLOUD = (
    r"bedrock|vertex|aiplatform|foundry|azure\.com|anthropic[\w.-]*\.api\.aws|claude\.googleapis"
)
_SELF_HOSTED = re.compile(
    r"^(?!ft:)[^:]*[^\d:]:|:(?:latest|free|\d+b)|\.gguf$|distill|[-_]q\d|gpt-oss"
)  # such as "qwen3:8b"

PROVIDERS = (
    Provider(
        name="anthropic",
        aliases=("claude",),
        hosts=("anthropic.com",),
        models=r"(?:[\w-]+\.)*claude",
        price_id="anthropic",
        automatic_cache=False,
        markers=True,
        offers_hour=True,
        rules=_CLAUDE_RULES,
    ),
    Provider(
        name="minimax",
        hosts=("minimax.io", "minimaxi.com", "minimax.chat"),
        models="minimax",
        price_id="minimax",
        markers=True,
    ),
    Provider(
        name="openai",
        hosts=("openai.com",),
        models=r"gpt-\d|chatgpt|o\d|codex|computer-use|ft:gpt",
        price_id="openai",
        cache_key=True,
        breakpoints=True,
        cache_lifetime=3600,
        max_size=48 * _MB,
        rules=_OPENAI_RULES,
    ),
    Provider(
        name="azure",
        hosts=("azure.com", "azure-api.net"),
        price_id="azure",
        cache_lifetime=3600,
        max_size=48 * _MB,
        rules=_OPENAI_RULES,
    ),
    Provider(
        name="codex",
        aliases=("openai-codex", "chatgpt"),
        hosts=("chatgpt.com",),
        price_id="openai",
        cache_key=True,
        cache_lifetime=3600,
        rejects=(
            "max_output_tokens",
            "temperature",
            "top_p",
            "prompt_cache_options",
            "prompt_cache_retention",
        ),
        forces={"stream": True, "store": False},
    ),
    Provider(
        name="deepseek",
        hosts=("deepseek.com",),
        models="deepseek",
        price_id="deepseek",
        rules={"needs_reasoning_field": True, "takes_files": False},
    ),
    Provider(
        name="gemini",
        aliases=("google", "google-vertex"),
        hosts=("googleapis.com",),
        models="(?:models/)?gemini",
        price_id="google",
        cache_lifetime=3600,
        max_size=20 * _MB,
        windows=(("gemini.*image", 32_768), ("gemini", 1_048_576)),
    ),
    Provider(
        name="kimi",
        aliases=("moonshot", "moonshotai"),
        hosts=("moonshot.ai", "moonshot.cn", "kimi.com", "kimi.ai"),
        models="kimi|moonshot",
        price_id="moonshotai",
        rules={"needs_reasoning_field": True, "takes_empty_reasoning": False},
    ),
    Provider(
        name="mistral",
        hosts=("mistral.ai",),
        models=r"(?:open-)?(?:mistral|ministral|magistral|codestral|devstral|pixtral)-[\w-]*(?:latest|\d{4}|nemo)$",
        price_id="mistral",
        automatic_cache=False,
        rules=STRICTEST | {"max_pictures": 8},
        windows=(("open-mi[sx]tral-\\d", 32_000), ("", 128_000)),  # the least of its current chat models
    ),
    Provider(
        name="groq",
        hosts=("groq.com",),
        price_id="groq",
        rules={"takes_reasoning_field": False, "takes_files": False, "max_tools": 128, "max_pictures": 5},
    ),
    Provider(
        name="cerebras",
        hosts=("cerebras.ai",),
        price_id="cerebras",
        rules={"takes_reasoning_field": False, "takes_files": False},
    ),
    Provider(name="xai", aliases=("x-ai",), hosts=("x.ai",), models="grok", price_id="x-ai"),
    Provider(name="openrouter", hosts=("openrouter.ai",), price_id="openrouter", automatic_cache=False),
)
UNKNOWN = Provider(name="unknown", automatic_cache=False, rules=STRICTEST)


class Traits(Struct, frozen=True, kw_only=True):
    """One model at one provider."""

    provider: Provider
    family: Family = "other"
    version: float = 0.0
    ratio: float = 1.15  # its tokens for one of o200k's, until usage says better
    cache_minimum: int = 1024
    input_cap: int | None = None
    max_media: int = 500
    binds_reasoning: bool = False
    forgets_reasoning: bool = False
    prefill: bool = True  # takes a request that ends on an assistant message
    system_messages: bool = False  # in the anthropic format, takes system messages among the others
    breakpoints: bool = False
    signs_calls: bool = False
    always_thinks: bool = False  # out of its output limit

    @property
    def maker(self) -> str:
        return self.provider.name if self.family == "other" else self.family

    @property
    def demands(self) -> Demands:
        own = _CLAUDE_RULES if self.family == "claude" else {}
        return Demands(prefill=self.prefill).but(own | self.provider.rules)

    def needs_reasoning(self, thinking: object) -> bool:
        """Whether an open tool round is refused unless it starts with reasoning."""
        if self.family == "gemini":
            return self.binds_reasoning
        return self.family == "claude" and isinstance(thinking, dict) and thinking.get("type") == "enabled"


def is_self_hosted(model: str) -> bool:
    return bool(_SELF_HOSTED.search(model.lower())) and "anthropic." not in model


def server_address(provider: str) -> str:
    """The host and the port of a base URL."""
    name = provider.lower()
    return urlsplit(name if "//" in name else f"//{name}").netloc.rpartition("@")[2]


def find_provider(provider: str | None, model: str, takes_markers: bool) -> Provider:
    """By name or base URL where one is given, else by the model's name."""
    if provider is None:
        known_ones = () if is_self_hosted(model) else PROVIDERS
        return next((known for known in known_ones if re.match(known.models, model.lower())), UNKNOWN)
    name, host = provider.lower(), server_address(provider).partition(":")[0]
    is_claude = takes_markers and ("claude" in model or "anthropic" in name)
    if is_claude and re.search(_CLAUDE_ON_A_CLOUD, name):  # the same API, sold by a cloud
        name, host = "anthropic", ""
    elif re.search("bedrock|amazonaws", name):  # its other models have templates of their own
        return UNKNOWN
    for known in PROVIDERS:
        if name in (known.name, *known.aliases) or any(f".{host}".endswith(f".{own}") for own in known.hosts):
            return known
    return UNKNOWN


def traits_of(provider: Provider, model: str) -> Traits:
    name = model.lower().rpartition("/")[2]
    found = re.search(r"(?<!\d)(\d)(?:[.-](\d)(?!\d))?(?!\d)", name)
    version = float(f"{found[1]}.{found[2] or 0}") if found else 0.0
    if "claude" in name:
        return _claude(provider, name, version or 9.0)  # an alias such as "-latest" is a new model
    if re.match(r"(?:ft:)?(?:gpt-\d|chatgpt|o\d|codex|computer-use)", name):
        large = version >= 5.4 and not re.search("mini|nano|cyber", name)
        return Traits(
            provider=provider,
            family="gpt",
            version=version,
            ratio=1.0,
            input_cap=None if version < 5 else 128_000 if "chat" in name else 922_000 if large else 272_000,
            binds_reasoning=version >= 6.2,
            forgets_reasoning=version < 5.6,
            breakpoints=provider.breakpoints and version >= 5.6,
        )
    if "gemini" in name:
        return Traits(
            provider=provider,
            family="gemini",
            version=version,
            ratio=1.2,
            cache_minimum=4096 if version >= 3 else 2048,
            max_media=3000,
            binds_reasoning=version >= 4,
            prefill=False,
            signs_calls=version >= 3 or not version,
        )
    return Traits(provider=provider)


def _claude(provider: Provider, name: str, version: float) -> Traits:
    opus, frontier = "opus" in name, "fable" in name or "mythos" in name
    binds = version >= (5.1 if frontier else 5.5)
    minimum = 1024
    if (opus and version in (4.5, 4.6)) or ("haiku" in name and version == 4.5):
        minimum = 4096
    elif (opus and version == 4.7) or ("haiku" in name and version < 4):
        minimum = 2048
    return Traits(
        provider=provider,
        family="claude",
        version=version,
        ratio=1.6 if version >= 4.7 else 1.3,
        cache_minimum=minimum,
        max_media=100,
        binds_reasoning=binds,
        forgets_reasoning=version < (4.5 if opus else 4.6),
        prefill=version < 4.6,
        system_messages=binds or frontier or (opus and version >= 4.8),
        always_thinks=frontier or version >= (5.5 if "haiku" in name else 5),
    )
