"""A long chat in a small window, with a model writing the summary in the background."""

from typing import Any

import anyio
from fake_provider import MODEL, openai_client

import ebbtide


async def main() -> None:
    client = openai_client()

    async def summarize(job: ebbtide.SummaryJob) -> Any:
        # `job.params` extends the conversation's last request, so the provider reads it from its cache.
        return await client.chat.completions.create(**job.params)

    async with client, ebbtide.Runtime(":memory:", summarizer=summarize) as runtime:
        options = {"max_completion_tokens": 1_000}
        chat = await runtime.conversation(
            "trip", format="openai-chat", model=MODEL, window=8_000, options=options
        )
        for day in range(1, 9):
            notes = f"On day {day} we walk along the coast and stop for lunch. " * 30
            await chat.append({"role": "user", "content": f"Shorten these notes: {notes}"})
            request = await chat.request()
            await chat.record(request, await client.chat.completions.create(**request.params))

        result = await chat.compact(focus="the route")
        print(f"Saved {result.tokens_saved} tokens with {', '.join(result.applied_strategies)}.\n")
        for message in (await chat.request()).params["messages"]:
            if "<conversation-checkpoint>" in message["content"]:
                print(message["content"])


anyio.run(main)
