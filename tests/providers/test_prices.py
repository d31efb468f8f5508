"""Our own sum is the price list's."""

import random

import genai_prices
import pytest
from genai_prices.data import providers

from ebbtide.providers.catalog import UNKNOWN
from ebbtide.providers.prices import find_listing
from ebbtide_actors.model.usage import Report, Usage

MAKERS = ("anthropic", "openai", "google", "x-ai", "perplexity", "mistral", "aws")


@pytest.mark.parametrize("maker", MAKERS)
def test_every_listed_model_is_priced_as_the_list_does(maker):
    chance, checked = random.Random(maker), 0
    for model in next(provider for provider in providers if provider.id == maker).models:
        listing = find_listing(model.id, UNKNOWN, maker)
        for size in (1_000, *(tier + step for tier in listing.tiers for step in (0, 1))) if listing else ():
            read, written = chance.randint(0, size // 2), chance.randint(0, size // 2)
            tokens = {"input_tokens": size, "output_tokens": 70}
            cached = {
                "cache_read_tokens": read,
                "cache_write_tokens": written,
                "cache_write_1h_tokens": written // 3,
            }
            theirs = [
                float(
                    genai_prices.calc_price(
                        genai_prices.Usage(**given), listing.model, provider_id=listing.provider_id
                    ).total_price
                )
                for given in (tokens | cached, tokens)
            ]
            assert listing.costs(Report(Usage(size, 70, read, written), size, written // 3)) == pytest.approx(
                theirs
            )
            checked += 1
    assert checked > 10
