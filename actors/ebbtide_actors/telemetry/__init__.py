"""Delivers events to subscribers and to the log."""
