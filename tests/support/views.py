"""Snapshots and setups made by hand, for testing rules without a runtime."""

from ebbtide_actors.model.message import Shown
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import Setup
from ebbtide_actors.model.usage import Sent
from ebbtide_actors.model.view import FRAMING, Snapshot, Step


def setup(**changes):
    fields = {
        "format": "plain",
        "model": "m",
        "policy": Policy(),
        "wire": None,
        "count": len,
        "tokenizer": "t",
    }
    return Setup(**fields | {"window": 11_000, "budget": 10_000, "reserve": 1_000} | changes)


def view(tokens, **changes):
    """Of generation 1."""
    return Snapshot().with_steps([Step("note", 1, shown=Shown("", tokens - FRAMING)).weighed()], **changes)


def sent(tokens, **changes):
    fields = dict.fromkeys(("at", "revision", "length", "epoch", "compactions", "spent_reasoning"), 0)
    fields |= {"ticket": 1, "generation": 1, "fingerprints": {}, "reserve": 1_000, "lifetime": 300.0}
    return Sent(**fields | {"counted": tokens, "forecast": tokens} | changes)
