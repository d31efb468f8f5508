"""Windows and prices, from genai-prices. It is slow to import, so it is imported on first use."""

import re
import time
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct

from ebbtide_actors.model.usage import Report

from .catalog import Provider, find_provider, is_self_hosted, traits_of


class Listing(Struct, frozen=True):
    model: str
    provider_id: str
    window: int | None
    tiers: frozenset[int] = frozenset({0})  # the sizes of input past which the prices change

    def costs(self, report: Report) -> tuple[float, float] | None:
        """Dollars as billed, and as they would be with no cache. None where they cannot be known."""
        usage, minute = report.usage, int(time.time() // 60)  # some prices go by the time of day
        # A gateway that fills a cache and reads it in one call reports the same tokens as both.
        written = min(usage.cache_write_tokens, usage.input_tokens - usage.cache_read_tokens)
        if report.has_extras or written < 0:
            return None
        tier = max(start for start in self.tiers if start < max(1, usage.input_tokens))
        fee, input, output, read, write, hour = _rates(self, tier, minute)
        uncached = fee + input * usage.input_tokens + output * usage.output_tokens
        return uncached + read * usage.cache_read_tokens + write * written + hour * min(
            report.long_writes, written
        ), uncached


@lru_cache(256)
def _rates(listing: Listing, tier: int, minute: int) -> tuple[float, ...]:
    """The fee for a call, the price of a token in and out, and what reading, writing and the hour each add.

    Within a tier a price is linear, and asking the library takes a fifth of a whole call.
    """
    import genai_prices

    def price(**tokens: int) -> Decimal:
        usage = genai_prices.Usage(**tokens)
        return genai_prices.calc_price(usage, listing.model, provider_id=listing.provider_id).total_price

    size = tier + 1
    fee, plain = price(input_tokens=0), price(input_tokens=size)
    written = price(input_tokens=size, cache_write_tokens=1)
    rates = (
        *(fee, (plain - fee) / size, price(input_tokens=size, output_tokens=1) - plain),
        *(price(input_tokens=size, cache_read_tokens=1) - plain, written - plain),
        price(input_tokens=size, cache_write_tokens=1, cache_write_1h_tokens=1) - written,
    )
    return tuple(map(float, rates))


def find_listing(model: str, provider: Provider, server: str | None = None) -> Listing | None:
    """At this server. Another host's window and prices say nothing of the same open model here."""
    import genai_prices

    bare, is_open = model.rpartition("/")[2], traits_of(provider, model).family == "other"
    places: list[tuple[str, dict[str, Any]]] = [(model, {"provider_api_url": f"https://{server}/"})] * bool(
        server
    )
    if server and "." not in server and ":" not in server:  # a name
        places = [(model, {"provider_id": "aws" if server == "bedrock" else server})]
    if provider.price_id:
        places = [(name, {"provider_id": provider.price_id}) for name in (model, bare)]
    if "anthropic.claude" in model:  # as Bedrock names it
        places.insert(0, (model, {"provider_id": "aws"}))
    if (
        provider.name == "openrouter"
        or not is_open
        or not (server or provider.price_id or is_self_hosted(model))
    ):
        places += [(bare, {}), (model, {"provider_id": "openrouter"})]
    for name, place in places:
        try:
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), name, **place)
        except LookupError:
            continue
        prices = vars(found.model_price).values()
        tiers = frozenset({0, *(tier.start for price in prices for tier in getattr(price, "tiers", ()))})
        return Listing(name, found.provider.id, found.model.context_window, tiers)
    return None


def find_window(model: str, provider: Provider, listing: Listing | None) -> int | None:
    name = model.lower().rpartition("/")[2]
    fallbacks = (provider if provider.windows else find_provider(None, name, False)).windows
    known = next((window for start, window in fallbacks if re.match(start, name)), None)
    return (listing and listing.window) or (known if listing or provider.windows else None)
