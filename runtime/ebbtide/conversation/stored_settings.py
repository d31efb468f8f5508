"""A handle's settings, and the shape in which they are stored. The stored names are on users' disks."""

from typing import Any

import msgspec
from msgspec import Struct

from ebbtide_actors.model.policy import Policy
from ebbtide_actors.transcript.stored import pin, unpin

from ..providers.rules import Rules, stated
from ..stores.credentials import without_credentials


class Settings(Struct, frozen=True, kw_only=True):
    format: str
    model: str
    provider: str | None = None
    window: int | None = None
    options: Any = None
    system: Any = None
    tools: Any = ()
    resources: Any = None
    policy: Policy = Policy()
    recall: bool | None = None
    rules: Rules | None = None


class _StoredPolicy(Struct):
    warning_ratio: float
    compact_ratio: float
    hard_ratio: float
    target_ratio: float
    recent_tail_ratio: float
    summary_ratio: float
    evidence_ratio: float
    hysteresis_ratio: float
    min_recent_messages: int
    keep_turns: int
    tool_result_max_age: float
    max_output_size: int
    read_tools: list[str]
    cache_ttl: str
    summary_timeout: float
    working_tokens: int | msgspec.UnsetType | None = msgspec.UNSET  # unset in store format 1


_SIZES = tuple(
    f"{name}_ratio" for name in ("warning", "compact", "target", "recent_tail", "summary", "evidence")
)
_PRESETS_OF_FORMAT_1: dict[tuple[float, ...], Policy] = {
    (0.72, 0.84, 0.58, 0.18, 0.08, 0.12): Policy(),
    (0.27, 0.30, 0.18, 0.04, 0.11, 0.0): Policy.economy(),
}


class _StoredSettings(Struct):
    format: str
    model: str
    provider: str | None
    window: int | None
    options: Any
    system: Any
    tools: Any
    resources: Any
    policy: _StoredPolicy
    recall: bool | None
    rules: dict[str, Any] = {}


def encode_settings(settings: Settings) -> bytes:
    stored = pin(
        _StoredSettings,
        settings,
        options=without_credentials(settings.options),
        tools=without_credentials(settings.tools),
        policy=pin(_StoredPolicy, settings.policy),
        rules=stated(settings.rules),
    )
    return msgspec.json.encode(stored)


def decode_settings(document: bytes) -> Settings:
    stored = msgspec.json.decode(document, type=_StoredSettings)
    return unpin(
        Settings, stored, policy=_policy(stored.policy), rules=Rules(**stored.rules) if stored.rules else None
    )


def _policy(stored: _StoredPolicy) -> Policy:
    """A preset of store format 1 stands for today's preset. Ratios that the user chose stay."""
    if stored.working_tokens is not msgspec.UNSET:
        return unpin(Policy, stored)
    preset = _PRESETS_OF_FORMAT_1.get(tuple(getattr(stored, name) for name in _SIZES))
    sizes = {name: getattr(preset, name) for name in _SIZES} if preset else {}
    if sizes and sizes["compact_ratio"] > stored.hard_ratio:
        preset, sizes = None, {}
    return unpin(Policy, stored, **sizes, working_tokens=preset.working_tokens if preset else None)
