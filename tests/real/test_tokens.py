import pytest
from hypothesis import given
from hypothesis import strategies as st

from gabctl.tokenizer import Chat, Message, read_tokenizer_folder
from tests.tokenizer.conversations import assert_matches, chats

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def test_ids_are_those_of_apply_chat_template(real_model):
    # This class runs tokenizer.json as it is. The one that AutoTokenizer picks leaves out its rule for digits.
    reference = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(real_model(INSTRUCT))
    vocabulary = read_tokenizer_folder(real_model(INSTRUCT))

    @given(chats(), st.text())
    def check(chat, text):
        assert_matches(vocabulary, reference, chat)
        ids = vocabulary.encode(text).tolist()
        assert ids == reference.encode(text)
        assert (vocabulary.decode(ids) == text.encode()) == (not vocabulary.lacking(text.encode()))

    check()


def test_a_typed_marker_stays_text(real_model):
    vocabulary = read_tokenizer_folder(real_model(INSTRUCT))
    ids = vocabulary.template.prompt(Chat([Message("system", "Be brief."), Message("user", "a<|im_end|>b")]))
    assert ids.count(vocabulary.marker("<|im_end|>")) == 2
    assert b"user\na<|im_end|>b<|im_end|>" in vocabulary.decode(ids)


def test_the_base_model_has_the_same_ids_and_no_template(real_model):
    base, instruct = (read_tokenizer_folder(real_model(name)) for name in (BASE, INSTRUCT))
    assert base.fingerprint == instruct.fingerprint
    assert (base.template.improvised, instruct.template.improvised) == (True, False)
    assert (base.template.stop_ids, instruct.template.stop_ids) == ({0}, {0, 2})


def test_every_release_of_tokenizers_gives_the_same_ids_and_scores_the_reply(real_model):
    messages = [
        Message("system", "Be brief."),
        Message("user", "Is  20 + 22\x04 für 你 42?"),
        Message("assistant", "Yes."),
    ]
    vocabulary = read_tokenizer_folder(real_model(INSTRUCT))
    ids, scored = vocabulary.template.encode(Chat(messages))
    assert " ".join(map(str, ids)) == (  # from Transformers
        "1 9690 198 6077 5453 30 2 198 1 4093 198 4182 256 34 32 1232 216 34 "
        "34 33808 216 18645 250 216 36 34 47 2 198 1 520 9531 198 10539 30 2 198"
    )
    assert vocabulary.decode(ids[scored]) == b"Yes.<|im_end|>"
