"""The provider: its window, its prompt cache, and the SDK clients that reach it."""

import json
import time
from copy import deepcopy
from itertools import accumulate

from . import prompt, replies
from .replies import Turn
from .rules import THINKING, Invalid, Rejected, keywords, need, overflow, validate
from .wire import ANTHROPIC, FORMATS, GEMINI, snaked, version

OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
SECONDS = {"5m": 300, "1h": 3600}
LOOK_BACK = 20


class FakeProvider:
    """`requests` holds the input count of each accepted request; `last` the last params, accepted or not."""

    def __init__(
        self, format, *, window=200_000, ratio=1.0, binds_reasoning=False, clock=time.time, script=None
    ):
        assert format in FORMATS, format
        self.format, self.window, self.ratio = format, window, ratio
        self.binds_reasoning, self.clock = binds_reasoning, clock
        self.script = script if callable(script) else iter(script or ())
        self.requests, self.last, self.reasoning_seen = [], None, 0
        self._cache = {}  # a prefix's digest: when it was last used, and its TTL

    def check(self, params):
        """The input count, or `Rejected`. Leaves the cache alone."""
        self._accept(params)
        return self.requests[-1]

    def usage_for(self, params):
        return self._usage(*self._accept(params), output=1)

    def respond(self, params, turn=None):
        body, blocks = self._accept(params)
        if turn is None:
            turn = self.script(params) if callable(self.script) else next(self.script, None)
        turn = turn or Turn("Done.")
        messages = replies.compose(self.format, body, turn, self._serial(blocks))
        return self._reply(body, blocks, deepcopy(messages), turn.stop, sign=True)

    def wrap(self, params, messages):
        """A response around recorded output, whose reasoning is signed afresh if this provider binds it."""
        messages = deepcopy([messages] if isinstance(messages, dict) else list(messages))
        return self._reply(*self._accept(params), messages, None, sign=self.binds_reasoning)

    def events(self, params, turn=None):
        return list(replies.STREAMS[self.format](self.respond(params, turn), params))

    def transport(self):
        import httpx2

        return httpx2.MockTransport(self._serve)

    def client(self, http=None, key="fake"):
        """The real async SDK client, answered in process."""
        import httpx2

        http = http or httpx2.AsyncClient(transport=self.transport(), trust_env=False)
        url = "https://provider.invalid"
        if self.format == GEMINI:
            from google import genai

            options = {"base_url": url, "httpx_async_client": http, "retry_options": {"attempts": 1}}
            return genai.Client(api_key=key, vertexai=False, http_options=options).aio
        if self.format == ANTHROPIC:
            from anthropic import AsyncAnthropic as Client
        else:
            from openai import AsyncOpenAI as Client
        return Client(api_key=key, base_url=url, http_client=http, max_retries=0, timeout=60)

    def _serve(self, request):
        import httpx2

        body = json.loads(request.content)
        if self.format == GEMINI:
            model, method = request.url.path.rsplit("/", 1)[1].split(":")
            contents, generation = body.pop("contents"), body.pop("generationConfig", {})
            params = {"model": model, "contents": contents, "config": {**body, **generation}}
            stream = method.startswith("stream")
        else:  # what the SDK has no keyword for came through `extra_body`
            extra = {key: body.pop(key) for key in list(body) if key not in keywords(self.format)}
            params, stream = {**body, **({"extra_body": extra} if extra else {})}, body.get("stream")
        try:
            if not stream:
                return httpx2.Response(200, json=self.respond(params))
            events = self.events(params)
        except Rejected as error:
            return httpx2.Response(error.status, json=error.body)
        lines = [
            (f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events
        ]
        text = "".join(lines) + ("data: [DONE]\n\n" if "choices" in events[0] else "")
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    def _accept(self, params):
        self.last = params
        try:
            body = validate(self.format, params, self.window)
            blocks = prompt.flatten(self.format, body)
            self.reasoning_seen = prompt.verify(self.format, blocks, self.binds_reasoning)
            total = self._count(blocks)
            limits = {**body, **snaked(body.get("config"))}
            output = next((limits[key] for key in OUTPUT_LIMITS if limits.get(key)), 0)
            words = overflow(self.format, total, output, self.window)
            need(total + output <= self.window, words, "context_length_exceeded")
        except Invalid as error:
            raise Rejected(self.format, str(error), error.code, error.status) from None
        except (AttributeError, LookupError, TypeError, json.JSONDecodeError) as error:
            raise Rejected(self.format, f"Missing or ill-formed field: {error!r}") from error
        self.requests.append(total)
        return body, blocks

    def _count(self, blocks):
        return round(self.ratio * sum(block.tokens for block in blocks))

    def _serial(self, blocks):
        """Unique, even across restarts, yet the same on every run."""
        return prompt.digest(str(len(self.requests)), *(block.digest for block in blocks))[:12]

    def _reply(self, body, blocks, messages, stop, sign):
        said = prompt.blocks_of(self.format, messages)
        if sign:
            fresh = {id(block.source) for block in said}
            for source, key, signature in prompt.signatures(self.format, blocks + said):
                if id(source) in fresh:
                    source[key] = signature
        usage = self._usage(body, blocks, self._count(said))
        serial = self._serial(blocks)
        return replies.envelope(self.format, body["model"], messages, usage, stop, serial, self.clock())

    def _usage(self, body, blocks, output):
        model, now = body["model"], self.clock()
        settings = json.dumps([body.get("tool_choice"), body.get("thinking")])  # these void the messages only
        links = (block.digest + ("" if block.role in ("tools", "head") else settings) for block in blocks)
        keys = list(accumulate(links, prompt.digest, initial=f"{model} {body.get('prompt_cache_key')}"))
        sizes = [round(self.ratio * size) for size in accumulate((b.tokens for b in blocks), initial=0)]
        total, minimum = sizes[-1], _cache_minimum(model)
        if self.format != ANTHROPIC:
            shared = max(
                (size for key, size in zip(keys, sizes, strict=True) if key in self._cache), default=0
            )
            self._cache.update(dict.fromkeys(keys))
            read = shared if shared >= minimum else 0
            billed = version(model, "gpt") >= (5, 6) and total >= minimum
            return replies.usage(self.format, total, read, {"30m": total - read} if billed else {}, output)
        # Position n is the prefix of n blocks. Only markers write, and each looks back for an earlier write.
        marks = {n: marker for n, block in enumerate(blocks, 1) if (marker := prompt.marker_of(block))}
        if body.get("cache_control"):
            last = max(n for n, block in enumerate(blocks, 1) if block.source.get("type") not in THINKING)
            marks[last] = body["cache_control"]
        marks = {n: marker.get("ttl", "5m") for n, marker in marks.items() if sizes[n] >= minimum}
        live = {key: ttl for key, (used, ttl) in self._cache.items() if now - used < SECONDS[ttl]}
        reach = (n for mark in marks for n in range(max(mark - LOOK_BACK, 0) + 1, mark + 1))
        hit = max((n for n in reach if keys[n] in live), default=0)
        self._cache.update({key: (now, live[key]) for key in keys[: hit + 1] if key in live})
        written, done = {}, hit
        for n, ttl in marks.items():
            self._cache[keys[n]] = now, live.get(keys[n], ttl)
            if n > done:
                written[ttl], done = written.get(ttl, 0) + sizes[n] - sizes[done], n
        return replies.usage(self.format, total, sizes[hit], written, output)


def _cache_minimum(model):
    claude, gemini = version(model, "claude"), version(model, "gemini")
    if gemini:
        return 4096 if gemini >= (3, 0) else 2048
    if claude >= (5, 5) or (claude >= (5, 0) and "sonnet" not in model):
        return 512
    return 1024 if "sonnet" in model else {(4, 5): 4096, (4, 6): 4096, (4, 7): 2048}.get(claude, 1024)
