"""Windows and prices, from genai-prices. It is slow to import, so it is imported on first use."""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ebbtide_actors.model.usage import Report

from .catalog import Provider, find_provider, is_self_hosted, traits_of


class Listing(Struct, frozen=True):
    model: str
    provider_id: str
    window: int | None

    def costs(self, report: Report) -> tuple[float, float] | None:
        """Dollars as billed, and as they would be with no cache. None where they cannot be known."""
        usage = report.usage
        # A gateway that fills a cache and reads it in one call reports the same tokens as both.
        written = min(usage.cache_write_tokens, usage.input_tokens - usage.cache_read_tokens)
        cached = {"cache_read_tokens": usage.cache_read_tokens, "cache_write_tokens": written}
        if report.long_writes:
            cached["cache_write_1h_tokens"] = min(report.long_writes, written)
        with suppress(ValueError, LookupError):  # figures that cannot be priced are no reason to lose a reply
            return None if report.has_extras else (self._price(report, **cached), self._price(report))
        return None

    def _price(self, report: Report, **cached: int) -> float:
        import genai_prices

        usage = report.usage
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, **cached
        )
        return float(genai_prices.calc_price(tokens, self.model, provider_id=self.provider_id).total_price)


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
        return Listing(name, found.provider.id, found.model.context_window)
    return None


def find_window(model: str, provider: Provider, listing: Listing | None) -> int | None:
    name = model.lower().rpartition("/")[2]
    fallbacks = (provider if provider.windows else find_provider(None, name, False)).windows
    known = next((window for start, window in fallbacks if re.match(start, name)), None)
    return (listing and listing.window) or (known if listing or provider.windows else None)
