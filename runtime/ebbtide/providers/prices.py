"""Windows and prices, from genai-prices. It is slow to import, so it is imported on first use."""

from msgspec import Struct

from ebbtide_actors.model.usage import Report


class Listing(Struct, frozen=True):
    model: str
    provider_id: str
    window: int | None

    def costs(self, report: Report) -> tuple[float, float]:
        """Dollars as billed, and as they would be with no cache."""
        usage = report.usage
        # A gateway that fills a cache and reads it in one call reports the same tokens as both.
        written = min(usage.cache_write_tokens, usage.input_tokens - usage.cache_read_tokens)
        cached = {"cache_read_tokens": usage.cache_read_tokens, "cache_write_tokens": written}
        if report.long_writes:
            cached["cache_write_1h_tokens"] = min(report.long_writes, written)
        return self._price(report, **cached), self._price(report)

    def _price(self, report: Report, **cached: int) -> float:
        import genai_prices

        usage = report.usage
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, **cached
        )
        return float(genai_prices.calc_price(tokens, self.model, provider_id=self.provider_id).total_price)


def find_listing(model: str, provider_id: str | None) -> Listing | None:
    import genai_prices

    bare = model.rpartition("/")[2]
    for name, provider in ((model, provider_id), (bare, None), (model, "openrouter")):
        try:
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), name, provider_id=provider)
        except LookupError:
            continue
        return Listing(name, found.provider.id, found.model.context_window)
    return None
