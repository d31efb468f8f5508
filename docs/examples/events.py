"""Watch a conversation fill its window and compact."""

import anyio
from anyio.abc import TaskStatus

import ebbtide


async def watch(runtime: ebbtide.Runtime, task_status: TaskStatus[None]) -> None:
    async with runtime.subscribe(ebbtide.BudgetLevelChanged, ebbtide.CompactionApplied) as events:
        task_status.started()
        async for event in events:  # ends when the runtime closes
            match event:
                case ebbtide.BudgetLevelChanged():
                    print(f"{event.previous} -> {event.level} at {event.tokens} of {event.budget} tokens")
                case ebbtide.CompactionApplied():
                    print(f"compacted from {event.tokens_before} to {event.tokens_after} tokens")


async def main() -> None:
    async with anyio.create_task_group() as tasks, ebbtide.Runtime(":memory:") as runtime:
        await tasks.start(watch, runtime)
        chat = await runtime.conversation("log", format="openai-chat", model="local", window=8_000)
        for number in range(40):
            await chat.append({"role": "user", "content": f"Entry {number}. " + "All is well. " * 60})
            await chat.request()
            await chat.append({"role": "assistant", "content": "Noted."})


anyio.run(main)
