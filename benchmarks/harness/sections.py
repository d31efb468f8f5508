"""The sections by name. Each is imported only by the process that runs it."""

import importlib

from .common import Config, Table

DEFAULT = (
    "call",
    "gateway",
    "step",
    "throughput",
    "wait",
    "stream",
    "stalls",
    "interfaces",
    "upkeep",
    "rounds",
    "imports",
    "adapters",
)
ON_CORPUS = ("bill", "memory", "retention", "forecast", "search", "exchanges", "moves")
ON_POSTGRES = ("step", "throughput", "catalogue")
OPTIONAL = ("catalogue", "soak", *ON_CORPUS)


async def measure(name: str, config: Config) -> list[Table]:
    module = importlib.import_module(f"benchmarks.{'quality' if name in ON_CORPUS else 'speed'}.{name}")
    if name in ON_CORPUS:
        rows = await module.measure(config.corpus)
    elif name == "adapters":
        rows = await module.measure(steps=config.pick(60, 5))
    else:
        return await module.measure(config)
    return [Table(name, module.__doc__.splitlines()[0], rows)]
