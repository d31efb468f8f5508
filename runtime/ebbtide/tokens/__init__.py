"""Counts text and media."""
