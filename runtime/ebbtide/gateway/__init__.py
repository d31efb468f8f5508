"""The gateway: any caller of a provider's API, unchanged, stays inside its window."""

from .gateway import Gateway

__all__ = ["Gateway"]

Gateway.__module__ = __name__
