"""Writes what stands in for the folded steps."""
