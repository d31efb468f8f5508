"""What the behaviour tests share: a conversation with its fake provider, and things to steer them with."""

import json
import random
import re
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel

import ebbtide
from support.fake import FakeProvider, Turn, assistant, messages_of, results, tool, user

MODELS = {
    "anthropic": "claude-sonnet-4-5",
    "openai-chat": "gpt-4.1",
    "openai-responses": "gpt-5",
    "gemini": "gemini-2.5-pro",
}
OUTPUT = 500
HANG = 20  # seconds; only ever reached by a test that would otherwise never end
HANDLE = re.compile(r"trh_[0-9a-f]{8,}")

_OUTPUT_KEYS = {"anthropic": "max_tokens", "openai-chat": "max_completion_tokens"}
_WORDS = re.findall(r"\w+", "river stone light table green paper cloud north glass music field horse water")


def prose(tokens, seed=0):
    """About that many tokens, the same for the same seed."""
    words = random.Random(seed).choices(_WORDS, k=tokens)
    return "\n".join(" ".join(words[at : at + 24]) for at in range(0, tokens, 25))


def strings(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


def shown(request):
    """All the text in a request's messages."""
    return "\n".join(strings(messages_of(request.params)))


def section(text, tag):
    found = re.search(rf"<{tag}(?: [^>]*)?>(.*?)</{tag}>", text, re.DOTALL)
    return found[1] if found else ""


def as_bytes(request):
    return json.dumps(request.params)


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now


class Summariser:
    """Gives `answers` in turn and then repeats the last; one may be an exception or a function of the job."""

    def __init__(self, *answers, gated=False):
        self.answers, self.jobs = list(answers or ["The story so far."]), []
        self.called, self.gate = anyio.Event(), anyio.Event()
        self.cancelled = anyio.Event()
        if not gated:
            self.gate.set()

    async def __call__(self, job):
        answer = self.answers[min(len(self.jobs), len(self.answers) - 1)]
        self.jobs.append(job)
        self.called.set()
        try:
            await self.gate.wait()
        except anyio.get_cancelled_exc_class():
            self.cancelled.set()
            raise
        if isinstance(answer, BaseException):
            raise answer
        return answer(job) if callable(answer) else answer


class Agent:
    """A conversation whose every request is judged by a provider with the same window."""

    def __init__(self, chat, provider):
        self.chat, self.provider, self.format = chat, provider, provider.format

    @classmethod
    async def open(cls, runtime, format="anthropic", *, id="chat", window=8_000, provider=None, **settings):
        defaults = {
            "model": MODELS[format],
            "system": "You are a careful engineer.",
            "tools": [tool(format, "read_file"), tool(format, "run")],
            "options": {_OUTPUT_KEYS.get(format, "max_output_tokens"): OUTPUT},
        }
        chat = await runtime.conversation(id, format=format, window=window, **defaults | settings)
        return cls(chat, provider or FakeProvider(format, window=window))

    async def say(self, text, **options):
        return await self.chat.append(user(self.format, text), **options)

    async def request(self, **options):
        request = await self.chat.request(**options)
        self.provider.check(request.params)
        return request

    async def sees(self):
        return shown(await self.request())

    async def reply(self, text="Done.", calls=(), reasoning=None):
        request = await self.chat.request()
        response = self.provider.respond(request.params, Turn(text, calls, reasoning))
        return await self.chat.record(request, response)

    async def exchange(self, said, answered="Done."):
        await self.say(said)
        return await self.reply(answered)

    async def call(self, name="run", path="a.py"):
        (call,) = (await self.reply("", [(name, {"path": path})])).tool_calls
        return call

    async def use(self, result, name="run", path="a.py", **options):
        """One call and its result, whose index is returned."""
        return await self.chat.tool_result((await self.call(name, path)).id, result, **options)

    async def talk(self, turns, tokens=100):
        for turn in range(turns):
            await self.exchange(f"Question {turn}. {prose(tokens, turn)}", f"Answer {turn}.")

    async def fill(self, share, tokens=100):
        """Talks until the view takes that share of the budget."""
        for turn in range(1_000):
            status = await self.chat.status()
            if status.tokens >= share * status.budget:
                return
            await self.exchange(f"Filler {turn}. {prose(tokens, turn)}")
        raise AssertionError("the view never grew that large")

    async def checkpoint(self):
        return (await self.chat.status()).checkpoint


async def folded(agent):
    """The checkpoint, once all that was said so far has left the window."""
    await agent.say("Carry on.")
    length = (await agent.chat.status()).messages
    for step in range(length, length + 8):
        await agent.chat.append(
            *assistant(agent.format, "", [(f"pad{step}", "pad", {})]),
            *results(agent.format, [(f"pad{step}", "pad", prose(600, step))]),
        )
    await agent.chat.compact()
    return await agent.checkpoint()


@asynccontextmanager
async def collected(runtime, *types, **options):
    """A list that holds the events once the block has ended. Settle first, so that all have arrived."""
    events = []
    async with runtime.subscribe(*types, **options) as subscription:
        yield events
    events += [event async for event in subscription]


async def cancelled_after(turns, call):
    """Runs `call` and cancels it after that many turns of the event loop. True if it finished first."""
    finished = False

    async def run():
        nonlocal finished
        await call()
        finished = True

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        for _ in range(turns):
            if not finished:
                await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    return finished


async def read_pages(chat, name="tool_result_read", **arguments):
    """Follows a recall tool's cursor as a model would, and returns the pages without their footers."""
    pages, offset = [], 0
    while True:
        page = await chat.recall(name, {**arguments, "offset": offset})
        more = re.search(r"\n\[Characters \d+ to \d+ of \d+\..* offset=(\d+)\]\Z", page)
        pages.append(page[: more.start()] if more else page)
        if not more:
            return pages
        offset = int(more[1])


def only(events, kind: type[ebbtide.Event]):
    return [event for event in events if isinstance(event, kind)]
