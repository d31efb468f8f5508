"""Owns the log and the view of every conversation."""
