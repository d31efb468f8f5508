"""The time that `import ebbtide` takes, beside that of its core dependencies."""

import os
import subprocess
import sys

from ..harness.common import Config, Table, ms, scratch_file

DEPENDENCIES = "anyio, msgspec, tiktoken, structlog"
METHOD = "The import statement alone, in fresh processes that take turns, with bytecode cached for both."
_PROGRAM = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"


async def measure(config: Config) -> list[Table]:
    samples: dict[str, list[float]] = {"ebbtide": [], DEPENDENCIES: []}
    with scratch_file("bytecode") as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(1 + config.pick(15, 2)):
            for modules, times in samples.items():
                command = [sys.executable, "-c", _PROGRAM.format(modules)]
                times.append(float(subprocess.check_output(command, env=env)))
    warm = {modules: times[1:] for modules, times in samples.items()}  # the first one compiles
    rows = [
        {
            "modules": modules,
            "fastest_ms": ms(times, 0),
            "median_ms": ms(times),
            "ratio": ms(times) / ms(warm[DEPENDENCIES]),
        }
        for modules, times in warm.items()
    ]
    return [Table("imports", METHOD, rows)]
