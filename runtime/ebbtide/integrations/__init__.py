"""Adapters for agent frameworks and OpenTelemetry. Each module needs the extra of its name."""
