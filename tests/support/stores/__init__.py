"""Fixtures and helpers for tests that need a store."""
