"""The OpenAI-compatible HTTP API, and its chat page."""
