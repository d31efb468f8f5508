"""Sections that measure what is kept, found, forecast and billed."""
