"""From raw text to your own mixture-of-experts chat model."""

TYPE_CHECKING = False  # importing `typing` for this would slow every start
if TYPE_CHECKING:
    from pathlib import Path

    from gabctl.infer.model import Device, Dtype, Model

__version__ = "0.1.0"


def load(model: "str | Path | None" = None, *, dtype: "Dtype | None" = None, device: "Device" = "auto") -> "Model":
    """A weights file, a model folder, a run or a Hub name, ready to `chat`, `generate` and `score`."""
    from gabctl.infer.model import Model

    return Model(model, dtype, device)
