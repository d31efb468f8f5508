"""A caller that owns its history and knows nothing of ebbtide, on the real SDKs and their stream helpers."""

import json

from ebbtide.formats.normalize import dump
from support import MODELS, OUTPUT
from support.fake import results, tool, user

SYSTEM = "You are a careful engineer."


class Caller:
    def __init__(self, format, client, stream=False, messages=(), system=SYSTEM):
        self.format, self.client, self.stream, self.system = format, client, stream, system
        self.messages, self.seen, self.usage = list(messages), [], None

    def say(self, text):
        self.messages.append(user(self.format, text))

    def answer(self, calls, text):
        self.messages += results(self.format, [(id, name, text) for id, name in calls])

    async def ask(self, tail=(), **options):
        """Adds the reply to the history, and gives its text and its calls. `tail` is sent but not kept."""
        send = getattr(self, f"_{self.format.removeprefix('openai-')}")
        reply, text, calls = await send([*self.messages, *tail], [tool(self.format, "run")], options)
        self.messages += reply
        self.seen.append(json.dumps(reply))
        return text, calls

    async def _final(self, helper, name):
        async with helper as stream:
            self.seen += [event.model_dump_json(warnings=False) async for event in stream]
            return await getattr(stream, f"get_final_{name}")()

    async def _anthropic(self, messages, tools, options):
        params = {"model": MODELS[self.format], "max_tokens": OUTPUT, "system": self.system, "tools": tools}
        params |= {"messages": messages, **options}
        api = self.client.messages
        reply = await (self._final(api.stream(**params), "message") if self.stream else api.create(**params))
        self.usage, blocks = reply.usage.output_tokens, dump(reply)["content"]
        calls = [(block["id"], block["name"]) for block in blocks if block["type"] == "tool_use"]
        assert (reply.stop_reason == "tool_use") == bool(calls)
        return [{"role": "assistant", "content": blocks}], "".join(b.get("text", "") for b in blocks), calls

    async def _chat(self, messages, tools, options):
        params = {"model": MODELS[self.format], "max_completion_tokens": OUTPUT, "tools": tools}
        params |= {"messages": [{"role": "system", "content": self.system}, *messages], **options}
        if self.stream:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            async for chunk in await self.client.chat.completions.create(**params, stream=True):
                assert chunk.choices or "stream_options" in options
                self.seen.append(chunk.model_dump_json())
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
        else:
            reply = await self.client.chat.completions.create(**params)
        message, self.usage = reply.choices[0].message, reply.usage and reply.usage.completion_tokens
        made = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.function.name, "arguments": c.function.arguments},
            }
            for c in message.tool_calls or ()
        ]
        assert (reply.choices[0].finish_reason == "tool_calls") == bool(made) and message.role == "assistant"
        echo = {"role": "assistant", "content": message.content} | ({"tool_calls": made} if made else {})
        return [echo], message.content or "", [(call["id"], call["function"]["name"]) for call in made]

    async def _responses(self, messages, tools, options):
        params = {"model": MODELS[self.format], "max_output_tokens": OUTPUT, "instructions": self.system}
        params |= {"tools": tools, "input": messages, **options}
        api = self.client.responses
        reply = await (self._final(api.stream(**params), "response") if self.stream else api.create(**params))
        self.usage, items = reply.usage.output_tokens, dump(reply)["output"]
        return (
            items,
            reply.output_text,
            [(item["call_id"], item["name"]) for item in items if "call_id" in item],
        )

    async def _gemini(self, messages, tools, options):
        config = {"max_output_tokens": OUTPUT, "system_instruction": self.system, "tools": tools, **options}
        params = {"model": MODELS[self.format], "contents": messages, "config": config}
        if self.stream:
            chunks = [chunk async for chunk in await self.client.models.generate_content_stream(**params)]
        else:
            chunks = [await self.client.models.generate_content(**params)]
        assert [bool(chunk.candidates[0].finish_reason) for chunk in chunks].count(True) == 1
        self.usage = chunks[-1].usage_metadata.candidates_token_count
        contents = [
            dump(chunk.candidates[0].content) for chunk in chunks
        ]  # one for each chunk, as its chats keep them
        parts = [part for content in contents for part in content["parts"]]
        calls = [(call.get("id"), call["name"]) for part in parts if (call := part.get("functionCall"))]
        return contents, "".join(part.get("text", "") for part in parts if not part.get("thought")), calls
