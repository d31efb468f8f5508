"""Reads back what has left the window."""
