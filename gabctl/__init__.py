"""From raw text to your own mixture-of-experts chat model."""

__version__ = "0.1.0"
