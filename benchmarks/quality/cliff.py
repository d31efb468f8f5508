"""The peer for what a compaction keeps: the real CliffCompaction, on the replay's cache and measures."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from ebbtide.formats import FORMATS
from ebbtide.replay import Recording
from ebbtide.replay.cache import MarkerCache, PrefixCache
from ebbtide.replay.misses import Misses, Share
from ebbtide.replay.prompt import LONG_TTL, SHORT_TTL, Block, Reader
from ebbtide.tokens.text import load_tokenizer

_PATHS = {
    "anthropic": "/v1/messages",
    "openai-responses": "/v1/responses",
    "openai-chat": "/v1/chat/completions",
}

Json = dict[str, Any]


def play(recording: Recording, prepare: Callable[[Json], Json]) -> tuple[float, dict[str, Share]]:
    """The bill and the misses of whatever turns each whole request body into the one that is sent."""
    format, reader = FORMATS[recording.format], Reader(recording.format, load_tokenizer("o200k_base")[1])
    messages = [format.parse(message) for message in recording.messages]
    misses = Misses(reader.head(recording.tools, recording.system))
    caches = {ttl: MarkerCache(recording.model) for ttl in (SHORT_TTL, LONG_TTL)}
    caches = caches if format.marks_blocks else {LONG_TTL: PrefixCache(LONG_TTL)}
    bills, previous = dict.fromkeys(caches, 0.0), 0
    for index, message in enumerate(messages):
        if message.role == "assistant" and index and messages[index - 1].role != "assistant":
            body = prepare({"model": recording.model, format.messages_key: recording.messages[:index]})
            blocks = reader.request(body | {"system": recording.system, "tools": recording.tools})
            misses.judge(blocks, list(_reply(messages, index)))
            for ttl, cache in caches.items():
                charge = cache.charge(_marked(blocks, previous, ttl), recording.times[index - 1])
                bills[ttl] += charge.cost(cache.write_price)
            previous = len(blocks)
        misses.add(message, reader.message(message.wire))
    return min(bills.values()), misses.shares  # whichever TTL is cheaper in hindsight


def cliff(recording: Recording, **settings: Any) -> Callable[[Json], Json]:
    from cliffcompaction.config import Config
    from cliffcompaction.dialects import detect
    from cliffcompaction.engine import Engine

    engine, dialect = Engine(Config(**settings)), detect(_PATHS[recording.format])
    return lambda body: engine.prepare(body, dialect).outgoing_body()


def _reply(messages: list[Any], start: int) -> Iterator[Any]:
    for message in messages[start:]:
        if message.role != "assistant":
            return
        yield message


def _marked(blocks: list[Block], previous: int, ttl: float) -> list[Block]:
    """The markers that a careful client would set: at the end, and where the request before ended."""
    ends = {len(blocks) - 1, previous - 1}
    return [structs.replace(block, ttl=ttl) if at in ends else block for at, block in enumerate(blocks)]
