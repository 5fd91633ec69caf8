"""A model file that is written over while it is served."""

import openai
import pytest

from tests.infer import models
from tests.infer.test_changing_files import overwrite, truncate
from tests.serve.conftest import serving


def test_the_next_request_gets_a_503_and_the_server_stops(tmp_path):
    with serving(path := models.polite(tmp_path / "m.safetensors"), status=1) as server:
        assert server.chat().choices[0].message.content == models.ANSWER_TEXT
        truncate(path)
        with pytest.raises(openai.InternalServerError, match="the model failed") as refused:
            server.chat()
        assert refused.value.status_code == 503 and str(tmp_path) not in refused.value.message
        server.process.wait(60)


def test_a_stream_ends_with_an_error_and_nothing_of_the_other_model(tmp_path):
    with serving(path := models.endless(tmp_path / "m.safetensors", 200_000), status=1) as server:
        chunks, texts = server.chat(stream=True), []
        next(chunks)
        overwrite(path)
        with pytest.raises(openai.APIError, match="the model failed"):
            texts.extend(chunk.choices[0].delta.content for chunk in chunks)
        assert set(texts) <= {"on ", "and "}
        server.process.wait(60)
