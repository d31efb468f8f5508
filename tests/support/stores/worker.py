"""An agent server's process, which reports to a file what it tries and what was acknowledged."""

import itertools
import json
import os
import random
import re
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import anyio

import ebbtide
from ebbtide_actors.kernel import leases
from support.fake import assistant, tool, user

FORMAT, WINDOW = "anthropic", 8_000
SETTINGS = {
    "format": FORMAT,
    "model": "claude-sonnet-4-5",
    "window": WINDOW,
    "options": {"max_tokens": 500},
    "tools": [tool(FORMAT, "run")],
}
PADDING = " The quick brown fox jumps over the lazy dog." * 20


class Process:
    """The parent's end."""

    def __init__(self, job, url, report: Path, *arguments):
        self.report = report
        report.touch()
        self._offset = report.stat().st_size
        command = [sys.executable, "-m", __name__, job, url, str(report), *map(str, arguments)]
        path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
        self._process = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def join(self):
        assert self._process.wait(300) == 0

    def await_progress(self, kind="acknowledged"):
        """Until it has reported `kind` since the last call, or since it started."""
        deadline = time.monotonic() + 120
        while not any(line[0] == kind for line in read_report(self.report, self._offset)):
            assert self._process.poll() is None, "the worker has failed"
            assert time.monotonic() < deadline, "the worker is stuck"
            time.sleep(0.005)
        self.forget_progress()

    def forget_progress(self):
        self._offset = self.report.read_bytes().rfind(b"\n") + 1

    def trim_report(self):
        """A kill can cut the last line short."""
        os.truncate(self.report, self.report.read_bytes().rfind(b"\n") + 1)


def read_report(path: Path, offset=0):
    return [json.loads(line) for line in path.read_bytes()[offset:].split(b"\n")[:-1]]


def response(text, calls=0):
    """The fake provider imports an SDK, which would take most of a worker's life. The parent consults it."""
    uses = [(f"toolu_{uuid.uuid4().hex}", "run", {"path": "a"}) for _ in range(calls)]
    [message] = assistant(FORMAT, text, uses)
    return {
        "id": uuid.uuid4().hex,
        "type": "message",
        "stop_reason": "tool_use" if calls else "end_turn",
        **message,
    }


class Worker:
    def __init__(self, runtime, report):
        self.runtime, self.report = runtime, Path(report)
        self.requests = 0

    def tell(self, *line):
        with self.report.open("ab", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")

    async def open(self, name):
        async def summarise(job):
            self.tell("summarised", name, re.findall(r'<(?:user|assistant) id="?(\d+)', job.text))
            await anyio.sleep(0.02)
            return "They talked about foxes."

        return await self.runtime.conversation(name, **SETTINGS, summarizer=summarise)

    async def write(self, name):
        """Runs an agent loop on a shared conversation until it is killed."""
        chat = await self.open("shared")
        # Like a client that retries a POST, it starts with the append that its predecessor tried last.
        tried = [line[1] for line in read_report(self.report) if line[0] == "tried"]
        for number in itertools.count(tried[-1] if tried else 0):
            self.tell("tried", number)
            mark = f"{name}{number}"
            while not await self._append(chat, mark):
                await anyio.sleep(0.02)
            with suppress(ebbtide.Conflict, ebbtide.StoreError):
                await self._answer(chat, f"{mark}-{os.getpid()}")

    async def _append(self, chat, mark):
        marks = [f"[[{mark}-first]]", f"[[{mark}-second]]"]
        try:
            indices = await chat.append(*(user(FORMAT, each + PADDING) for each in marks), key=mark)
        except ebbtide.StoreError:
            return False
        for each, index in zip(marks, indices, strict=True):
            self.tell("acknowledged", each, index)
        return True

    async def _answer(self, chat, mark):
        request = await chat.request()
        self.requests += 1
        if self.requests % 20 == 1:
            self.tell("request", request.params)
        reply = await chat.record(request, response(f"[[{mark}-reply]]", random.randrange(3)))
        self.tell("acknowledged", reply.text, None)
        for number, call in enumerate(reply.tool_calls):
            result = f"[[{mark}-result{number}]]"
            await chat.tool_result(call.id, result + PADDING * random.choice([1, 1, 1, 30]))
            self.tell("acknowledged", result, None)

    async def serve(self, seed, conversations, turns):
        """Takes turns in conversations picked at random. Each question says where it expects to land."""
        chance = random.Random(seed)
        picks = [str(number % int(conversations)) for number in range(int(turns))]
        chance.shuffle(picks)
        names = set(picks)

        async def take_turns():
            while picks:
                chat = await self.open(name := picks.pop())
                async with chat.turn():
                    mark = f"{name}:{len(await chat.history())}"
                    await chat.append(user(FORMAT, f"question {mark}{PADDING * 6}"))
                    request = await chat.request()
                    await chat.record(request, response(f"answer {mark}"))

        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(take_turns)
        for name in names:
            await (await self.open(name)).settle()

    async def reply(self, name):
        chat = await self.open(name)
        request = await chat.request()
        [call] = (await chat.record(request, response("from the other process", 1))).tool_calls
        await chat.tool_result(call.id, "their result")

    async def hold(self, name):
        async with (await self.open(name)).turn():
            self.tell("holding")
            await anyio.sleep_forever()


async def main(job, url, report, *arguments):
    if job == "hold":
        leases.SECONDS = 1.0  # so that its test need not wait long after the kill
    async with ebbtide.Runtime(url) as runtime:
        await getattr(Worker(runtime, report), job)(*arguments)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
