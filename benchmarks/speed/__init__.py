"""Timed sections."""
