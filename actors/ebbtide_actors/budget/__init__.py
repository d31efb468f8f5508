"""Forecasts the size of the next request and watches the watermarks."""
