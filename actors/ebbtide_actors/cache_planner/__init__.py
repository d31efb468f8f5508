"""Decides how each request is cached, and explains misses."""
