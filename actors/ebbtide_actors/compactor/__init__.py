"""Decides what leaves the window, and what stands in for it."""
