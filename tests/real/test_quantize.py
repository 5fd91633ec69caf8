"""Calibrated `q4` on a trained model."""

import json
from pathlib import Path

Q4_K_M_BYTES = 105_454_592
MOST_KL = 0.046  # what Q4_K_M loses on WikiText-2
TEXT = Path(__file__).parents[2] / "docs/quantizing.md"


def test_smollm2_in_q4_is_smaller_than_q4_k_m_and_loses_little(real_model, gabctl):
    folder = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert gabctl("convert", folder, "q4.safetensors", "--dtype", "q4", "--json").json["bytes"] < Q4_K_M_BYTES
    compared = gabctl("eval", TEXT, "-m", folder, "-m", "q4.safetensors", "--json")
    assert 0 < json.loads(compared.text.splitlines()[-1])["kl"] < MOST_KL
