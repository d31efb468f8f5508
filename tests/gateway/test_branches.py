"""No request is sent with a word that its own list did not carry."""

import json
import random
import re
from copy import deepcopy

import anyio
import httpx2
import pytest

import ebbtide
from ebbtide.gateway import Gateway
from support import prose, strings
from support.callers import Caller
from support.fake import FORMATS, FakeProvider, Turn, assistant, messages_of, user

pytestmark = pytest.mark.anyio
WINDOW = 4_000
CANARY = re.compile(r"canary\d+x")


def joined(value):
    """A stream splits words between a Gemini caller's contents."""
    return "".join(text for text in strings(value) if text != "model")


class Upstream:
    """Searches for every canary now and then, and checks each request against what its caller carried."""

    def __init__(self, format, chance):
        self.chance, self.carried, self.count, self.searches = chance, {}, 0, 0
        self.provider = FakeProvider(format, window=WINDOW, script=self.turn)
        self.leaks = []

    def canary(self):
        self.count += 1
        return f"canary{self.count}x"

    def turn(self, params):
        if self.chance.random() < 0.3:
            self.searches += 1
            return Turn(
                "",
                [
                    ("conversation_search", {"query": "canary secret"}),
                    ("conversation_read", {"id": 0, "count": 50}),
                ],
            )
        said = f"secret {self.canary()}" if self.chance.random() < 0.7 else "Done."
        return Turn(said, [("run", {})] * (self.chance.random() < 0.5))

    async def serve(self, request):
        self.leaks += (
            set(CANARY.findall(joined(json.loads(request.content)))) - self.carried[request.headers["x-call"]]
        )
        for _ in range(self.chance.randrange(30)):
            await anyio.lowlevel.checkpoint()
        if self.chance.random() < 0.05:
            return httpx2.Response(529, json={"error": {"message": "Overloaded"}})
        return self.provider._serve(request)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", FORMATS)
async def test_edits_regenerations_retries_and_sub_agents(tmp_path, format, seed):
    chance = random.Random(f"{format} {seed}")
    upstream, name = Upstream(format, chance), {"ebbtide-conversation": "shared"} if seed else {}

    async def summarize(job):
        return " ".join(CANARY.findall(json.dumps(messages_of(job.params)))[-20:]) or "Nothing yet."

    async def step(caller, clients):
        call, tail = (
            str(len(upstream.carried)),
            [user(format, f"secret {upstream.canary()}")] * (chance.random() < 0.2),
        )
        upstream.carried[call] = set(CANARY.findall(joined([*caller.messages, *tail])))
        headers, caller.client, caller.stream = (
            {"x-call": call} | name,
            chance.choice(clients),
            chance.random() < 0.5,
        )
        caller.points.append(deepcopy(caller.messages))
        try:
            _, calls = await caller.ask(
                tail,
                **{"http_options": {"headers": headers}}
                if format == "gemini"
                else {"extra_headers": headers},
            )
        except Exception as error:
            assert "Overloaded" in str(error)
            return
        text = f"secret {upstream.canary()} {prose(300, upstream.count)}"
        caller.answer(calls, text) if calls else caller.say(text)

    def branch(source):
        caller = Caller(
            format,
            None,
            messages=deepcopy(chance.choice([source.messages, *source.points[-3:], *source.points[:1]])),
        )
        caller.points = []
        move, found = chance.random(), CANARY.findall(text := json.dumps(caller.messages))
        if move < 0.3:  # a sub-agent
            caller.say(f"secret {upstream.canary()}")
        elif move < 0.7 and found:  # an edit, mostly near the end
            old = chance.choice(found[-3:] if move < 0.6 else found)
            caller.messages = json.loads(text.replace(old, upstream.canary()))
        return caller

    store = tmp_path / "store.db"
    async with (
        ebbtide.Runtime(store, summarizer=summarize) as one,
        ebbtide.Runtime(store, summarizer=summarize) as other,
    ):
        transport = httpx2.MockTransport(upstream.serve)
        clients = [
            upstream.provider.client(Gateway(r, window=WINDOW).async_client(transport=transport))
            for r in (one, other)
        ]
        callers = [Caller(format, None, messages=[user(format, "Hello.")]) for _ in range(2)]
        for caller in callers:
            caller.points = []
        for _ in range(20):
            callers = [*callers[-3:], branch(chance.choice(callers))]
            async with anyio.create_task_group() as tasks:
                for caller in callers:
                    tasks.start_soon(step, caller, clients)
    assert upstream.leaks == [] and upstream.searches > 10


@pytest.mark.parametrize(
    "header", ["authorization", "x-api-key", "api-key", "ocp-apim-subscription-key", "cookie"]
)
async def test_a_credential_scopes_a_conversation_and_is_never_stored(tmp_path, header):
    provider, seen = FakeProvider("openai-chat", script=lambda params: Turn("Yes.")), []
    transport = httpx2.MockTransport(lambda request: seen.append(request.headers) or provider._serve(request))
    async with ebbtide.Runtime(tmp_path / "store.db") as runtime:
        http, ids, messages = Gateway(runtime, window=8_000).async_client(transport=transport), [], []
        for key in ("walnut-key", "walnut-key", "cobalt-key"):
            messages.append(user("openai-chat", "Go on."))
            headers = {header: key, "ebbtide-conversation": "same", "idempotency-key": str(len(ids))}
            body = {"model": "gpt-4.1", "messages": messages}
            response = await http.post(
                "https://provider.invalid/v1/chat/completions", json=body, headers=headers
            )
            messages.append(response.json()["choices"][0]["message"])
            ids.append(response.headers["ebbtide-conversation-id"])
            assert seen[-1][header] == key and "ebbtide-conversation" not in seen[-1]
        assert ids[0] == ids[1] != ids[2]
    assert b"walnut" not in (tmp_path / "store.db").read_bytes()


async def test_two_branches_go_on_without_rewinding_each_other(runtime):
    provider = FakeProvider("anthropic", script=lambda params: Turn(f"Reply {len(provider.requests)}."))
    client = provider.client(Gateway(runtime, window=8_000).async_client(transport=provider.transport()))
    first = Caller("anthropic", client)
    for text in ("One.", "Two."):
        first.say(text)
        await first.ask()
    second = Caller("anthropic", client, messages=first.messages[:2])
    for turn in range(6):
        for caller in (second, first):
            caller.say(f"Turn {turn}.")
            await caller.ask()
    histories = [await (await runtime.get(listing.id)).history() for listing in await runtime.find()]
    assert histories == [first.messages, second.messages]


@pytest.mark.parametrize("habit", ["keeps its reasoning", "drops it", "never asked"])
@pytest.mark.parametrize("format", FORMATS)
async def test_an_equal_short_reply_does_not_bring_another_callers_reasoning(runtime, format, habit):
    search = Turn("", [("conversation_search", {"query": "walnut"})])
    script = [
        Turn("Hello.", reasoning="Mine."),
        search,
        Turn("Hello.", reasoning="Theirs: walnut."),
        Turn("Yes."),
    ]
    provider = FakeProvider(format, script=script[habit == "never asked" :])
    client = provider.client(Gateway(runtime, window=8_000).async_client(transport=provider.transport()))
    one, other = (
        Caller(format, client, messages=[user(format, "Hi")], system=text) for text in ("One", "walnut")
    )
    for caller in (one, other)[habit == "never asked" :]:
        await caller.ask()
    other.say("And so?")
    await other.ask()
    assert "Theirs" in json.dumps(provider.last)
    if habit != "keeps its reasoning":
        one.messages[1:] = assistant(format, "Hello.")
    one.say("And now?")
    one.system = "One, a minute later"
    await one.ask()
    sent = json.dumps(provider.last)
    assert "walnut" not in sent and ("Mine." in sent) == ("Mine." in json.dumps(one.messages))
