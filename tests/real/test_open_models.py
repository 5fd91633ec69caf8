"""A real open model, held to Transformers' numbers."""

import numpy as np
import pytest

from gabctl import formats

torch = pytest.importorskip("torch", reason="needs the parity extra")
transformers = pytest.importorskip("transformers", reason="needs the parity extra")

TEXT = "The river rises in the hills north of the town, and reaches the sea after some 140 kilometres. " * 3


def test_smollm2s_logits_are_transformers_also_after_an_export(real_model, gabctl):
    folder = real_model("HuggingFaceTB/SmolLM2-135M")
    ours = formats.load_model(folder, "f32")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert ours.vocabulary.encode(TEXT).tolist() == ids
    gabctl("convert", folder, "export", "--to", "transformers")
    for source in folder, "export":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with torch.no_grad():
            expected = theirs(torch.tensor([ids])).logits[0].numpy()
        np.testing.assert_allclose(np.array(ours.transformer.logits(ids)), expected, atol=1e-3, rtol=0)
    described = gabctl("inspect", "export", "--json").json
    assert (described["base_model"], described["license"]) == ("HuggingFaceTB/SmolLM2-135M", "apache-2.0")
