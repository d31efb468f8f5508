"""Whatever a caller is given is its own: no edit of it reaches a conversation, or another caller."""

import json
from copy import deepcopy

import pytest

import ebbtide
from support import Agent, Summariser, as_bytes, prose
from support.fake import FORMATS, Turn, assistant, results, tool, user

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
MARK = "SCRIBBLED"
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def settings(format):
    """Something that can be changed, in every place that takes it."""
    headers = {"anthropic-beta": "one"}
    if format == G:
        options = {"stop_sequences": ["END"], "http_options": {"headers": headers}}
        system = [{"text": "Be careful."}]
    else:
        options = {"metadata": {"user_id": "nobody"}, "extra_headers": headers}
        system = "Be careful." if format == R else [{"type": "text", "text": "Be careful."}]
    return {"system": system, "options": options, "tools": [tool(format, "run")], "resources": {"a": "Aa."}}


def nodes(value):
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nodes(item)


def scribble(value):
    for node in list(nodes(value)):
        if isinstance(node, dict):
            node.update({key: MARK for key, item in node.items() if isinstance(item, str)}, mark=MARK)
        elif isinstance(node, list):
            node.append(MARK)


async def busy(runtime, format, **more):
    agent = await Agent.open(runtime, format, **settings(format) | more)
    await agent.chat.pin("rule", "Be brief.")
    await agent.say("Look.")
    await agent.use({"found": ["a.py"]})
    await agent.reply("Seen.", reasoning="Hm.")
    await agent.say("And?")
    return agent


async def everything(chat):
    return as_bytes(await chat.request()), json.dumps(await chat.export()), json.dumps(await chat.history())


@every_format
async def test_an_edit_of_one_request_reaches_no_other(runtime, format):
    mine, theirs = await busy(runtime, format, id="mine"), await busy(runtime, format, id="theirs")
    held = [await mine.request(), await theirs.request()]
    unread = [await mine.chat.request(), await theirs.chat.request()]
    before = [as_bytes(request) for request in held]
    scribble((await mine.request()).params)
    for requests in (held, unread, [await mine.request(), await theirs.request()]):
        assert [as_bytes(request) for request in requests] == before


@every_format
async def test_params_are_plain_values_and_none_is_there_twice(runtime, format):
    """YAML refuses a subclass, and writes an alias for an object that it has seen."""
    found = list(nodes((await (await busy(runtime, format)).request()).params))
    assert {type(node) for node in found} <= {dict, list, str, int, float, bool, type(None)}
    containers = [id(node) for node in found if isinstance(node, dict | list)]
    assert len(set(containers)) == len(containers)


async def test_an_edit_stays_in_its_request_and_the_reply_is_still_recorded(runtime):
    agent = await busy(runtime, A)
    request = await agent.request()
    response = agent.provider.respond(request.params, Turn("Fine."))
    request.params["metadata"]["user_id"] = "somebody"
    assert request.params is request.params
    assert request.params["metadata"] == {"user_id": "somebody"}
    scribble(request.params)
    assert (await agent.chat.record(request, response)).text == "Fine."
    assert MARK not in str(await everything(agent.chat))


@every_format
@pytest.mark.parametrize("read", ["history", "export"])
async def test_an_edit_of_what_was_read_changes_nothing(runtime, format, read):
    chat = (await busy(runtime, format)).chat
    before = await everything(chat)
    scribble(await getattr(chat, read)())
    assert await everything(chat) == before


@every_format
async def test_an_edit_of_what_was_given_changes_nothing(runtime, format):
    given, overrides = settings(format), settings(format)["options"]
    agent = await Agent.open(runtime, format, **given)
    appended, result = user(format, "Look."), {"found": ["a.py"]}
    await agent.chat.append(appended)
    request = await agent.chat.request()
    response = agent.provider.respond(request.params, Turn("", [("run", {"paths": ["a.py"]})]))
    (call,) = (await agent.chat.record(request, response)).tool_calls
    (pending,) = await agent.chat.pending_calls()
    await agent.chat.tool_result(call.id, result)
    synced = [*await agent.chat.history(), user(format, "And?")]
    await agent.chat.sync(synced)
    unread, kept = await agent.chat.request(options=overrides), deepcopy(synced)
    scribble([given, overrides, appended, response, call.arguments, pending.arguments, result, synced])
    assert MARK not in str([unread.params, await everything(agent.chat)])
    assert await agent.chat.sync(kept) == []
    assert MARK not in as_bytes(await (await busy(runtime, format, id="other")).request())


@every_format
async def test_an_edit_of_a_summary_job_reaches_no_request_and_no_later_job(runtime, format):
    seen = []

    def vandal(job):
        seen.append(json.dumps(job.params))
        scribble(job.params)
        return "The story so far."

    agent = await busy(runtime, format, summarizer=Summariser(vandal))
    for _ in range(2):
        await agent.talk(8, tokens=300)
        await agent.chat.compact()
    assert len(seen) >= 2
    assert MARK not in str([seen, await everything(agent.chat)])


@every_format
@pytest.mark.parametrize(
    "read",
    [ebbtide.ContextManager.get_messages, lambda m: m.state.messages, lambda m: m.compress().messages],
    ids=["get_messages", "state", "compress"],
)
def test_an_edit_of_a_managers_messages_changes_nothing(format, read):
    manager = ebbtide.ContextManager(format=format)
    given = [user(format, prose(20)), *assistant(format, "On it.", [("a", "run", {"paths": ["a.py"]})])]
    manager.add_message(*given, *results(format, [("a", "run", "ok")]))
    held = manager.get_messages()
    before = deepcopy(held)
    scribble([given, read(manager)])
    assert manager.get_messages() == held == before
