"""Tasks with different settings share one conversation on two runtimes, and do things at random.

Every call ends, every request is its handle's own and valid, and the log holds what was acknowledged.
A seed fixes each task's choices but not how they interleave. EBBTIDE_SEEDS=0:500 runs more of them.
"""

import itertools
import json
import math
import os
import random
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import anyio
import pytest

import ebbtide
from support import HANG, Agent, as_bytes, cancelled_after, prose, shown, strings
from support.fake import FORMATS, FakeProvider, Turn, tool, user, without_markers

pytestmark = pytest.mark.anyio

SEEDS = range(*map(int, os.environ.get("EBBTIDE_SEEDS", "0:1").split(":")))
TASKS, STEPS = 4, 35
# The last of each binds signed reasoning to all that precedes it.
MODELS = {
    "anthropic": ["claude-sonnet-4-5", "claude-opus-4-7", "claude-opus-5-5"],
    "openai-chat": ["gpt-4.1", "deepseek-chat", "gpt-5.6"],
    "openai-responses": ["gpt-5", "gpt-5.6", "gpt-6.2"],
    "gemini": ["gemini-2.5-pro", "gemini-3-pro", "gemini-4-pro"],
}
WEIGHTS = {
    "say": 20,
    "ask": 12,
    "answer": 36,
    "result": 16,
    "pin": 4,
    "compact": 3,
    "sync": 5,
    "cancel": 6,
    "look": 4,
    "edit": 1,
    "rewind": 2,
    "delete": 0.5,
}


@pytest.fixture
def anyio_backend(seed, format):
    return "trio" if (seed + FORMATS.index(format)) % 3 == 2 else "asyncio"


@dataclass
class Span:
    """A call that wrote at `index`, or that cut the log there. Times are ticks of one counter."""

    start: int
    end: float = math.inf
    index: int | None = None
    acknowledged: bool = False


class Session:
    def __init__(self, runtimes, format, seed):
        self.runtimes, self.format, self.seed = runtimes, format, f"{format} {seed}"
        self.ticks, self.written, self.cuts, self.refused = itertools.count(), {}, [], set()
        self.handles, self.syncing, self.cutting, self.replies = [], 0, 0, 0

    async def open(self):
        """Each of three settings on each runtime. Prompts and models repeat, so some handles agree."""
        choose, models = random.Random(self.seed).choice, MODELS[self.format]
        for model in (models[-1], choose(models), choose(models)):
            window, persona = choose([5_000, 8_000, 14_000]), choose("AB")
            binds = model == models[-1] and self.format != "openai-chat"
            settings = {
                "model": model,
                "window": window,
                "provider": FakeProvider(self.format, window=window, binds_reasoning=binds),
                "system": f"persona_{persona} {prose(200, persona)}",
                "tools": [tool(self.format, name) for name in ("run", choose(["read_file", "view"]))],
                "summarizer": choose([None, self.summarise]),
            }
            for runtime in self.runtimes:
                agent = await Agent.open(runtime, self.format, **settings)
                agent.runtime, agent.settings = runtime, settings
                self.handles.append(agent)

    async def summarise(self, job):
        await anyio.sleep(0.002)
        return "The story so far."

    async def work(self, number):
        dice = random.Random(f"{self.seed} {number}")
        for action in dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
            agent = dice.choice(self.handles)
            try:
                with anyio.fail_after(HANG):
                    await getattr(self, action)(agent, dice)
            except Exception as error:
                error.add_note(f"in {action}, as {agent.settings['model']} in {agent.settings['window']}")
                raise

    def text(self, dice, *sizes):
        return f"item_{next(self.ticks)}_ {prose(dice.choice(sizes), dice.random())}"

    @contextmanager
    def writing(self, text):
        span = self.written[text] = Span(next(self.ticks))
        try:
            yield span
        except ebbtide.Error:
            self.refused.add(text)
            raise
        span.end, span.acknowledged = next(self.ticks), True

    @contextmanager
    def cut(self, index):
        self.cuts.append(span := Span(next(self.ticks), index=index))
        self.cutting += 1
        try:
            yield
            span.acknowledged = True
        finally:
            span.end = next(self.ticks)
            self.cutting -= 1

    @contextmanager
    def unless_cut(self, *errors):
        """Lets these errors pass only if a rewind or a delete ran meanwhile."""
        start = next(self.ticks)
        try:
            yield
        except errors:
            if not any(cut.end > start for cut in self.cuts):
                raise

    async def say(self, agent, dice):
        text = self.text(dice, 5, 100, 400, 900)
        with self.writing(text) as span:
            (span.index,) = await agent.say(text)

    async def ask(self, agent, dice):
        context, settings = self.text(dice, 10) if dice.random() < 0.4 else None, agent.settings
        request = await agent.request(context=context)
        sent = as_bytes(request)
        assert request.params["model"] == settings["model"]
        assert sent.count("persona_") == 1
        assert settings["system"].split()[0] in sent
        assert all(name in strings(request.params) for name in strings(settings["tools"]))
        assert not context or shown(request).count(context) == 1, "the context is missing or repeated"
        return request

    async def answer(self, agent, dice):
        request, text = await self.ask(agent, dice), self.text(dice, 5, 100)
        calls = [("run", {"path": f"{dice.randrange(9)}.py"}) for _ in range(dice.choice([0, 1, 1, 3]))]
        response = agent.provider.respond(request.params, Turn(text, calls, "Let me see."))
        recorder = dice.choice([agent, agent, dice.choice(self.handles)])
        with suppress(ebbtide.Conflict), self.writing(text):
            await recorder.chat.record(request, response)
            self.replies += 1

    async def result(self, agent, dice):
        with self.unless_cut(ebbtide.InvalidMessage, ebbtide.Conflict):
            for call in await agent.chat.pending_calls():
                text = self.text(dice, 5, 200, 3_000)
                with self.writing(text) as span:
                    span.index = await agent.chat.tool_result(call.id, text)

    async def pin(self, agent, dice):
        key = dice.choice("ab")
        await (agent.chat.pin(key, self.text(dice, 20)) if dice.random() < 0.7 else agent.chat.unpin(key))

    async def compact(self, agent, dice):
        with self.unless_cut(ebbtide.Conflict):
            await agent.chat.compact()

    async def look(self, agent, dice):
        with self.unless_cut(ebbtide.Conflict):
            await dice.choice([agent.chat.status, agent.chat.export, lambda: agent.chat.search("river")])()

    async def sync(self, agent, dice):
        if self.cutting:  # an old list would rightly bring back what was just removed
            return
        self.syncing += 1
        history, text = await agent.chat.history(), self.text(dice, 20)
        with suppress(ebbtide.Conflict), self.writing(text) as span:
            (span.index,) = await agent.chat.sync([*history, user(self.format, text)])
            assert span.index == len(history)
        self.syncing -= 1

    async def edit(self, agent, dice):
        if self.cutting or self.syncing:
            return
        self.syncing += 1
        self.cutting += 1
        history, text = await agent.chat.history(), self.text(dice, 20)
        kept = history[: -dice.randint(1, 4)]
        with self.writing(text) as span, self.cut(len(kept)):
            (span.index,) = await agent.chat.sync([*kept, user(self.format, text)], rewind=True)
        span.start = span.end  # its own cut cannot have removed it
        self.syncing -= 1
        self.cutting -= 1

    async def rewind(self, agent, dice):
        with self.unless_cut(ebbtide.InvalidMessage, ValueError, ebbtide.Conflict):
            length = max(0, (await agent.chat.status()).messages - dice.choice([1, 3, 12]))
            if not self.syncing:
                with self.cut(length):
                    await agent.chat.rewind(length)

    async def delete(self, agent, dice):
        if not self.syncing:
            with self.cut(0):
                await agent.runtime.delete("chat")

    async def cancel(self, agent, dice):
        action = dice.choice([self.say, self.ask, self.answer, self.result, self.pin, self.compact])
        own = random.Random(dice.random())
        await cancelled_after(dice.randrange(60), lambda: action(agent, own))

    async def audit(self):
        one, two = self.handles[:2]
        await self.say(one, random.Random(0))
        for agent in self.handles:  # also waits out the writes whose callers were cancelled
            await agent.chat.settle()
        history = await one.chat.history()
        assert await two.chat.history() == history
        found = Counter(text for text in strings(history) if text.startswith("item_"))
        assert set(found.values()) == {1}, "a message is there twice"
        assert set(found) <= set(self.written) - self.refused, "a message is there that should not be"
        for text, span in self.written.items():
            if not span.acknowledged:
                continue
            # A reply's index is not reported, so any later cut may have taken it, and only one at 0 must.
            may = [
                c for c in self.cuts if c.end > span.start and (span.index is None or c.index <= span.index)
            ]
            must = [c for c in may if c.acknowledged and c.start > span.end and c.index <= (span.index or 0)]
            if text in found:
                assert not must, f"{text[:12]} outlived its removal"
                assert span.index is None or text in strings(history[span.index])
            else:
                assert may, f"{text[:12]} is lost"
        for one, two in zip(self.handles[::2], self.handles[1::2], strict=True):
            for agent in (one, two):
                await agent.request()
                await agent.chat.settle()
            sent = [json.dumps(without_markers((await agent.request()).params)) for agent in (one, two)]
            assert sent[0] == sent[1]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", FORMATS)
async def test_concurrent_sessions_end_stay_valid_and_agree(store_url, format, seed):
    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as two:
        session = Session([one, two], format, seed)
        await session.open()
        async with anyio.create_task_group() as tasks:
            for number in range(TASKS):
                tasks.start_soon(session.work, number)
        with anyio.fail_after(HANG):
            await session.audit()
    assert session.replies
