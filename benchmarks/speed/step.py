"""The latency of one step, by the size of the history."""

from collections import defaultdict
from contextlib import nullcontext

from ..harness.common import Config, Table, freeze_heap, ms, timed
from ..harness.contenders import PEER, ROOMY, contenders
from ..harness.postgres import scratch_schema
from ..harness.workload import RESULT_TOKENS, Workload

# Tokens of history, and the steps that a conversation takes before a fresh one replaces it.
STEPS = {10_000: 4, 100_000: 12, 800_000: 60}
METHOD = (
    "A step appends a call and its 1,500-token result, then reads the next request's body. Contenders take "
    "turns on fresh conversations whose history averages the size shown. Files are at WAL and "
    "synchronous = FULL. The mean includes waiting for background work; the speed-up is by p50, over the "
    "peer with tiktoken."
)


async def measure(config: Config) -> list[Table]:
    workload = Workload(config.corpus)
    rounds, steps_in_round = config.pick((5, 60), (1, 8))
    steps, settling = defaultdict(list), defaultdict(list)
    with scratch_schema(config.postgres) if config.postgres else nullcontext() as postgres:
        async with contenders(postgres, floors=True) as openers:
            freeze_heap()
            for size in [*STEPS] * rounds:
                length = min(STEPS[size], steps_in_round)
                for _ in range(steps_in_round // length):
                    history = workload.history(size - RESULT_TOKENS * (length // 2 + 1))
                    warm_up, *script = (workload.step() for _ in range(length + 1))
                    for name, open in openers.items():
                        chat = await open(history, ROOMY)
                        await chat.step(warm_up)
                        await chat.settle()
                        for items in script:
                            await timed(steps[size, name], chat.step(items))
                        await timed(settling[size, name], chat.settle())
                        assert not await chat.compactions(), "the history was meant to stay whole"
                        chat.close()
    rows = [
        {
            "history": size,
            "contender": name,
            "steps": len(samples),
            "p50_ms": ms(samples),
            "p99_ms": ms(samples, 0.99),
            "mean_ms": 1000 * (sum(samples) + sum(settling[size, name])) / len(samples),
            "speed_up": ms(steps[size, PEER]) / ms(samples),
        }
        for (size, name), samples in steps.items()
    ]
    return [Table("step", METHOD, rows)]
