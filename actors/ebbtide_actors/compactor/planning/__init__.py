"""Decides where to cut the view and what to shorten."""
