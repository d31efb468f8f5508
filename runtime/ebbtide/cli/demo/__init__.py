"""`ebbtide demo`: the runtime is real; the model, the tools and the summariser are scripted."""

from .agent import run

__all__ = ["run"]
