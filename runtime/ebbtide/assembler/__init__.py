"""Makes a request out of a view."""
