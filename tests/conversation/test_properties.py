"""Random sessions keep three promises: every request fits, nothing is lost, and the prefix holds.

A seed fixes the actions but not the timing of background work. EBBTIDE_SEEDS=0:500 runs more of them.
"""

import json
import os
import random
import re
from contextlib import AsyncExitStack

import anyio
import pytest

import ebbtide
from support import HANDLE, HANG, OUTPUT, Agent, Clock, cancelled_after, prose, read_pages, shown, strings
from support.fake import FORMATS, FakeProvider, Rejected, Turn, assistant, extends, messages_of, results, user

pytestmark = pytest.mark.anyio

SEEDS = range(*map(int, os.environ.get("EBBTIDE_SEEDS", "0:4").split(":")))
STEPS = 120
# The last of each binds signed reasoning to all that precedes it.
MODELS = {
    "anthropic": ["claude-sonnet-4-5", "claude-opus-4-7", "claude-opus-5-5"],
    "openai-chat": ["gpt-4.1", "deepseek-chat", "gpt-5.6"],
    "openai-responses": ["gpt-5", "gpt-5.6", "gpt-6.2"],
    "gemini": ["gemini-2.5-pro", "gemini-3-pro", "gemini-4-pro"],
}
WEIGHTS = {
    "say": 10,
    "cut_stream": 2,
    "edit": 1,
    "change_prompt": 1,
    "paste": 1,
    "ask": 8,
    "answer": 20,
    "result": 16,
    "late_result": 2,
    "defer": 2,
    "scripted_round": 2,
    "instruct": 1,
    "pin": 2,
    "compact": 1,
    "settle": 3,
    "release": 2,
    "pause": 1,
    "rewind": 2,
    "fork": 1,
    "cancel": 3,
    "restart": 2,
    "audit": 2,
}


@pytest.fixture
def anyio_backend(seed):
    return "trio" if seed % 3 == 2 else "asyncio"


class Session:
    def __init__(self, path, format, seed):
        self.path, self.format, self.random = path, format, random.Random(f"{format} {seed}")
        self.clock, self.stack, self.gate = Clock(), AsyncExitStack(), anyio.Event()
        self.model, self.window = MODELS[format][seed % 3], self.random.choice([4_000, 6_000, 12_000])
        binds = seed % 3 == 2 and format != "openai-chat"
        self.provider = FakeProvider(format, window=self.window, binds_reasoning=binds, clock=self.clock)
        self.settings = {"model": self.model, "window": self.window, "provider": self.provider}
        if self.model == "claude-sonnet-4-5" and seed % 2:
            thinking = {"type": "enabled", "budget_tokens": 1_024}
            self.settings["options"] = {"max_tokens": 1_024 + OUTPUT, "thinking": thinking}
            self.settings["window"] = self.provider.window = self.window + 1_024
        self.moods = random.Random(seed) if self.random.random() < 0.7 else None
        self.id, self.serial, self.bad_jobs = "chat", 0, []
        self.log, self.pins, self.left_behind = [], {}, {}
        self.calls = []  # (id, index of its message), for calls without a result
        self.in_flight = None
        self.previous = None  # the last request, and the number of compactions before it

    async def start(self):
        runtime = ebbtide.Runtime(self.path, clock=self.clock, summarizer=self.moods and self.summarise)
        self.runtime = await self.stack.enter_async_context(runtime)
        self.chat = (await Agent.open(runtime, self.format, id=self.id, **self.settings)).chat

    async def summarise(self, job):
        try:
            self.provider.check(job.params)
        except Rejected as error:
            self.bad_jobs.append(error)
        mood = self.moods.choice(["quick", "quick", "slow", "failing", "empty", "endless"])
        if mood == "slow":
            await self.gate.wait()
        if mood == "failing":
            raise ConnectionError("REJECTED")
        return {"empty": " ", "endless": "REJECTED " * 20_000}.get(mood, "The story so far.")

    def text(self, *sizes):
        self.serial += 1
        return f"item_{self.serial} {prose(self.random.choice(sizes), self.serial)}"

    async def append(self, *messages):
        indices = await self.chat.append(*messages)
        assert indices == list(range(len(self.log), len(self.log) + len(messages)))
        self.log += messages

    async def learn(self, *texts):
        """Takes over what ebbtide wrote itself, having checked that it only added, and added `texts`."""
        history = await self.chat.history()
        assert history[: len(self.log)] == self.log
        added = "\n".join(strings(history[len(self.log) :]))
        assert all(text in added for text in texts)
        self.log = history

    async def say(self):
        await self.append(user(self.format, self.text(5, 40, 300)))

    async def paste(self):
        await self.append(user(self.format, self.text(self.window // 2, self.window * 2)))

    async def instruct(self):
        if self.format.startswith("openai"):
            await self.append({"role": "system", "content": self.text(10)})

    async def scripted_round(self):
        """Calls and results that the application appends itself, with an id that it has used before."""
        if self.in_flight or "options" in self.settings or self.provider.binds_reasoning:
            return
        await self.say()
        calls = assistant(self.format, "", [("same", "run", {"path": "x"})])
        await self.append(*calls, *results(self.format, [("same", "run", self.text(20, 400))]))

    async def ask(self):
        context = self.text(10, 100) if self.random.random() < 0.25 else None
        before = (await self.chat.status()).compactions
        request = self.in_flight = await self.chat.request(context=context)
        status, text = await self.chat.status(), shown(request)
        self.provider.check(request.params)
        assert messages_of(json.loads(request.body)) == messages_of(request.params)
        assert request.tokens <= ebbtide.Policy().hard_ratio * status.budget + 1
        assert all(pin in text for pin in self.pins.values())
        assert "REJECTED" not in text
        if context:
            assert context in text, "the context is missing"
        if self.previous and self.previous[1] == status.compactions:
            assert extends(self.previous[0].params, request.params), "the prefix changed"
        self.previous = request, before
        said = set(strings(self.log))
        for handle in self.random.sample(handles := HANDLE.findall(text), min(len(handles), 2)):
            whole = await self.chat.read(handle)
            assert whole in said or re.search(r"item_|file_|conversation_read", whole)

    async def answer(self):
        if not self.in_flight:
            await self.ask()
        request, self.in_flight, choose = self.in_flight, None, self.random.choice
        calls = [
            (choose(["read_file", "run"]), {"path": f"src/file_{self.random.randrange(9)}.py"})
            for _ in range(choose([0, 0, 1, 1, 1, 2, 5]))
        ]
        if self.log and self.random.random() < 0.1:
            calls.append(("conversation_read", {"id": self.random.randrange(len(self.log))}))
        text = "" if calls and self.random.random() < 0.5 else self.text(5, 60, 250)
        response = self.provider.respond(request.params, Turn(text, calls, choose([None, "Let me see."])))
        reply = await self.chat.record(request, response)
        assert [call.name for call in reply.tool_calls] == [n for n, _ in calls if n != "conversation_read"]
        if self.random.random() < 0.1:
            assert (await self.chat.record(request, response)).tool_calls == reply.tool_calls
        await self.learn(*filter(None, [text]))
        self.calls += [(call.id, len(self.log)) for call in reply.tool_calls]

    async def cut_stream(self):
        await self.ask()
        request, self.in_flight = self.in_flight, None
        turn = Turn(self.text(60), [("run", {})], "Let me see.")
        events = self.provider.events(request.params, turn)

        async def upstream():
            for event in events[: self.random.randrange(len(events))]:
                yield event

        async with self.chat.stream(request, upstream()) as stream:
            async for _ in stream:
                pass
        await self.learn()
        self.calls += [(call.id, len(self.log)) for call in stream.reply.tool_calls]

    async def edit(self):
        length, message = self.some_length(), user(self.format, self.text(20))
        assert await self.chat.sync([*self.log[:length], message], rewind=True) == [length]
        await self.cut_to(length, message)

    async def change_prompt(self):
        self.settings["system"], self.previous = self.text(10, 300), None
        self.chat = (await Agent.open(self.runtime, self.format, id=self.id, **self.settings)).chat

    async def result(self):
        pending = {call.id for call in await self.chat.pending_calls()}
        calls = [call for call in self.calls if call[0] in pending]
        for call in self.random.sample(calls, len(calls))[: self.random.choice([1, 9, 9])]:
            await self.give(call)

    async def late_result(self):
        if self.calls:
            await self.give(self.random.choice(self.calls))

    async def give(self, call):
        self.calls.remove(call)
        text = self.text(5, 100, 100, 600, self.window // 5, self.window * 3)
        index = await self.chat.tool_result(call[0], text, is_error=self.random.random() < 0.1)
        assert index == len(self.log)
        await self.learn(text)

    async def defer(self):
        if pending := await self.chat.pending_calls():
            await self.chat.defer(self.random.choice(pending).id)

    async def pin(self):
        key, self.previous = self.random.choice("ab"), None
        if self.pins.pop(key, None):
            await self.chat.unpin(key)
        else:
            self.pins[key] = self.text(20)
            await self.chat.pin(key, self.pins[key])

    async def release(self):
        self.gate.set()
        self.gate = anyio.Event()

    async def compact(self):
        self.gate.set()
        await self.chat.compact()
        await self.release()

    async def settle(self):
        self.gate.set()
        await self.chat.settle()
        await self.release()

    async def pause(self):
        self.clock.now += self.random.choice([10, 400, 4_000])

    def some_length(self):
        total = len(self.log)
        return self.random.choice([self.random.randint(0, total), max(0, total - self.random.randint(1, 4))])

    async def cut_to(self, length, *added):
        self.log, self.in_flight, self.previous = [*self.log[:length], *added], None, None
        self.calls = [call for call in self.calls if call[1] <= length]
        assert await self.chat.history() == self.log

    async def rewind(self):
        await self.chat.rewind(length := self.some_length())
        await self.cut_to(length)

    async def fork(self):
        length = self.random.choice([len(self.log), self.some_length()])
        self.left_behind[self.id] = list(self.log)
        self.id += "'"
        self.chat = await self.chat.fork(self.id, length)
        previous = self.previous if length == len(self.log) else None
        await self.cut_to(length)
        self.previous = previous

    async def cancel(self):
        turns, kind = self.random.randrange(40), self.random.choice(["append", "request", "compact"])
        if kind == "append":
            messages = [user(self.format, self.text(5, 400)) for _ in range(2)]
            finished = await cancelled_after(turns, lambda: self.chat.append(*messages))
            history = await self.chat.history()
            assert history == self.log + messages or (history == self.log and not finished)
            self.log = history
        else:
            await cancelled_after(turns, getattr(self.chat, kind))

    async def restart(self):
        await self.stack.aclose()
        await self.start()
        assert await self.chat.history() == self.log

    async def audit(self):
        assert await self.chat.history() == self.log
        for id, log in self.left_behind.items():
            assert await (await self.runtime.get(id)).history() == log
        for index in self.random.sample(range(len(self.log)), min(2, len(self.log))):
            for text in (text for text in strings(self.log[index]) if text.startswith("item_")):
                assert text in "".join(await read_pages(self.chat, "conversation_read", id=index))
                assert index in [hit.index for hit in await self.chat.search(text.split()[0], limit=50)]
        assert not self.bad_jobs


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", FORMATS)
async def test_random_sessions_fit_lose_nothing_and_keep_their_prefix(tmp_path, format, seed):
    session = Session(tmp_path / "store.db", format, seed)
    actions = session.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS)
    with anyio.fail_after(HANG * 3):
        async with session.stack:
            await session.start()
            for step, action in enumerate(["say", *actions, "ask", "audit"]):
                try:
                    await getattr(session, action)()
                except Exception as error:
                    error.add_note(f"{session.model} in {session.window}, after {actions[:step][-12:]}")
                    raise
