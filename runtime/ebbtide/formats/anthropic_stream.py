"""Anthropic's stream events and usage."""

from typing import Any

import msgspec

from ebbtide_actors.model.message import Json
from ebbtide_actors.model.usage import Report, Usage

from .base import Accumulator
from .fields import fields, figure, objects
from .normalize import plain

CALL_DROPPED = "call_dropped"  # ours: the unfinished call is gone, so those that are left are whole
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def _usage(counts: Any) -> Usage:
    read, written = figure(counts, "cache_read_input_tokens"), figure(counts, "cache_creation_input_tokens")
    return Usage(
        figure(counts, "input_tokens") + read + written, figure(counts, "output_tokens"), read, written
    )


def read_usage(counts: Any, ran_tools: bool = False) -> Report | None:
    if not isinstance(counts, dict):
        return None
    usage = _usage(counts)
    occupancy = usage.input_tokens
    iterations = objects(counts.get("iterations"))
    server_tools = counts.get("server_tool_use")
    if iterations:
        occupancy = _usage(iterations[0]).input_tokens if iterations[0].get("type") == "message" else 0
    elif ran_tools or (isinstance(server_tools, dict) and any(server_tools.values())):
        occupancy = 0  # a sum over the server's rounds
    long_writes = figure(counts, "cache_creation", "ephemeral_1h_input_tokens")
    # Searches have a price of their own, and other iterations are outside these totals.
    searched = figure(counts, "server_tool_use", "web_search_requests") > 0
    has_extras = searched or any(iteration.get("type") != "message" for iteration in iterations)
    return Report(
        usage, occupancy, long_writes, counts.get("cache_read_input_tokens") is not None, has_extras
    )


class AnthropicAccumulator(Accumulator):
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, list[str]] = {}
        self._stopped = False

    def feed(self, event: Any) -> None:
        found = fields(event)
        kind = found.get("type")
        if kind == "content_block_delta":
            delta = fields(found["delta"])
            if key := _PIECES.get(delta["type"]):
                self._pieces[found["index"]].append(delta[key])
            else:
                self._amend(self._blocks[found["index"]], plain(found["delta"], "event"))
        elif kind == "content_block_start":
            self._blocks[found["index"]] = plain(found["content_block"], "event")
            self._pieces[found["index"]] = []
        elif kind == "content_block_stop":
            if found.get("incomplete"):
                del self._blocks[found["index"]]
                self._message[CALL_DROPPED] = True
        elif kind == "message_start":
            self._message = plain(found["message"], "event")
        elif kind == "message_delta":
            delta = plain(found.get("delta") or {}, "event")
            self._message |= {key: value for key, value in delta.items() if value is not None}
            usage = plain(found.get("usage") or {}, "event")
            later = {key: value for key, value in usage.items() if value is not None}
            self._message["usage"] = (self._message.get("usage") or {}) | later
        elif kind == "message_stop":
            self._stopped = True
        elif kind == "error":
            self.error = plain(event, "event")

    @staticmethod
    def _amend(block: Json, delta: Json) -> None:
        if delta.pop("type") == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        else:
            block |= delta

    def whole(self) -> Json | None:
        if not self._stopped:
            return None
        content = list(self._message.get("content") or ())
        for index, block in self._blocks.items():
            joined = "".join(self._pieces[index])
            if block["type"] in ("text", "thinking"):
                block = block | {block["type"]: (block.get(block["type"]) or "") + joined}
            elif joined:
                try:
                    block = block | {"input": msgspec.json.decode(plain(joined, "event"))}
                except msgspec.DecodeError:  # cut off by the output limit: running half a call would be worse
                    self._message[CALL_DROPPED] = True
                    continue
            content.append(block)
        return self._message | {"content": content}

    def text(self) -> str:
        texts = (
            (block, self._pieces[index]) for index, block in self._blocks.items() if block["type"] == "text"
        )
        return "".join((block.get("text") or "") + "".join(pieces) for block, pieces in texts)

    def usage(self) -> Report | None:
        return read_usage(self._message.get("usage"))
