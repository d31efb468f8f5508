"""Whether compactions get slower, or their checkpoints larger, as they add up."""

import ebbtide

from ..harness.common import Config, Table, freeze_heap, loop_lag, ms, scratch_file, timed
from ..harness.contenders import conversation
from ..harness.workload import TASK, Workload

_WINDOW, _GROUP = 64_000, 20
METHOD = "One endless tool turn in a 64k window: 25,000 tokens are appended, then compact() is timed."


async def measure(config: Config) -> list[Table]:
    workload, rows = Workload(config.corpus), []
    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            chat = await conversation(runtime, workload.history(0), _WINDOW)
            freeze_heap()
            for first in range(1, config.pick(100, _GROUP), _GROUP):
                seconds, stalls = [], []
                for _ in range(_GROUP):
                    await chat.append(*workload.history(25_000)[1:])
                    await chat.settle()
                    async with loop_lag() as lags:
                        await timed(seconds, chat.compact())
                    stalls += lags
                status = await chat.status()
                rows.append(
                    {
                        "rounds": f"{first} to {first + _GROUP - 1}",
                        "compactions": status.compactions,
                        "p50_ms": ms(seconds),
                        "longest_stall_ms": ms(stalls, 1),
                        "view_tokens": status.tokens,
                        "checkpoint_tokens": status.parts["checkpoint"],
                        "holds_goal": TASK in status.checkpoint,
                    }
                )
    return [Table("rounds", METHOD, rows)]
