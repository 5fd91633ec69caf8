"""SmolLM2, grown into a mixture."""

from pathlib import Path

import numpy as np

from gabctl import formats
from tests.real.test_open_models import TEXT, torch, transformers


def test_smollm2_grown_has_the_same_logits_also_as_a_mixtral_in_transformers(real_model, gabctl):
    folder = real_model("HuggingFaceTB/SmolLM2-135M")
    Path("text.txt").write_text(TEXT)
    gabctl("experts", "grow", folder, "grown.safetensors", "--experts", 4, "--data", "text.txt")
    gabctl("convert", "grown.safetensors", "export", "--to", "transformers")
    ids = transformers.AutoTokenizer.from_pretrained("export")(TEXT).input_ids
    dense, grown = (
        np.array(formats.load_model(m, "f32").transformer.logits(ids)) for m in (folder, "grown.safetensors")
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained("export", dtype=torch.float32)
    assert type(theirs).__name__ == "MixtralForCausalLM"
    with torch.no_grad():
        np.testing.assert_allclose(theirs(torch.tensor([ids])).logits[0].numpy(), dense, atol=1e-3, rtol=0)
    np.testing.assert_allclose(grown, dense, atol=1e-4, rtol=0)
