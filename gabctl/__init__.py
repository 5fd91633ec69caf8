"""From raw text to your own mixture-of-experts chat model."""

lazy from pathlib import Path

lazy from gabctl.infer.model import Device, Dtype, Model

__version__ = "0.3.0"


def load(model: str | Path | None = None, *, dtype: Dtype | None = None, device: Device = "auto") -> Model:
    """A weights file, a model folder, a run or a Hub name, ready to `chat`, `generate` and `score`."""
    return Model(model, dtype, device)
