import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gabctl.errors import InputError
from gabctl.tokenizer import Chat, Message, ToolCall, chat_row, parse_vocabulary, read_tokenizer_folder
from gabctl.tokenizer.pretrained.sandbox import SandboxedTemplate
from tests.tokenizer.conversations import TOOLS, WORDS, assert_matches, chats
from tests.tokenizer.open_models import KINDS, write_tokenizer

TRAITS = {"thinking": {"traces": True, "tools": True}, "bracketed": {"system": False}}
QUESTION, ANSWER = Message("user", "Hi"), Message("assistant", "Yes")


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return {kind: read_tokenizer_folder(write_tokenizer(tmp_path_factory.mktemp(kind), kind)) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_those_of_apply_chat_template_and_replies_are_scored(vocabularies, kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    for name, text in vocabularies[kind].tuned().files().items():
        (tmp_path / name).write_text(text)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)

    @settings(max_examples=60)
    @given(chats(**TRAITS.get(kind, {})), st.sampled_from([None, True, False]))
    def check(chat, think):
        assert_matches(vocabularies[kind], reference, chat, think)

    check()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(data=st.data())
def test_typed_markers_stay_text_wherever_they_are(vocabularies, kind, data):
    vocabulary = vocabularies[kind]
    chat = data.draw(chats([*WORDS, "§", "§§"], **TRAITS.get(kind, {})))
    marker = vocabulary.tokens[max(vocabulary.template.stop_ids)].decode()

    def typed(message):
        calls = [
            ToolCall(call.name, {"what": call.arguments["what"].replace("§", marker)}) for call in message.tool_calls
        ]
        thinking = message.thinking and message.thinking.replace("§", marker)
        return Message(message.role, message.content.replace("§", marker), thinking, message.scored, calls)

    ids, scored = vocabulary.template.encode(Chat([typed(one) for one in chat.messages], chat.tools, chat.date))
    clean, clean_scored = vocabulary.template.encode(chat)
    assert vocabulary.decode(ids).decode() == vocabulary.decode(clean).decode().replace("§", marker)
    markers = set(vocabulary.markers.values())
    found, expected = (
        [pair for pair in zip(one.tolist(), mask.tolist(), strict=True) if pair[0] in markers]
        for one, mask in ((ids, scored), (clean, clean_scored))
    )
    assert found == expected


def test_a_template_that_drops_earlier_traces_is_scored_as_it_writes_them(vocabularies):
    vocabulary = vocabularies["thinking"]
    traced = Message("assistant", "<think>\nhm\n</think>\n\nYes")
    ids, scored = vocabulary.template.encode(Chat([QUESTION, traced, QUESTION, traced]))
    assert vocabulary.decode(ids[scored]) == b"Yes<|im_end|><think>\nhm\n</think>\n\nYes<|im_end|>"


def test_training_is_told_a_fixed_date(vocabularies):
    vocabulary, messages = vocabularies["dated"], [QUESTION, ANSWER]
    assert b"It is 01 January 2025." in vocabulary.decode(vocabulary.template.encode(Chat(messages))[0])
    prompt = vocabulary.template.prompt(Chat([QUESTION], date=datetime.date(2030, 5, 6)))
    assert b"It is 06 May 2030." in vocabulary.decode(prompt)


def test_what_is_held_out_does_not_depend_on_the_template(vocabularies):
    chat = Chat([QUESTION, ANSWER])
    assert {chat_row(chat, one.template)[0] for one in vocabularies.values()} == {chat_row(chat, None)[0]}


def test_a_base_model_gets_a_template_which_its_tuned_vocabulary_carries(vocabularies):
    base = vocabularies["base"]
    ids, scored = base.template.encode(Chat([Message("system", "Be brief."), QUESTION, ANSWER]))
    assert base.decode(ids) == b"Be brief.\n\nUser: Hi\n\nAssistant: Yes<|endoftext|>"
    assert base.decode(ids[scored]) == b" Yes<|endoftext|>"
    tuned = parse_vocabulary(base.tuned().to_json(), "tuned")
    assert (base.template.improvised, tuned.template.improvised) == (True, False)
    assert (tuned.fingerprint, tuned.template.fingerprint) == (base.fingerprint, base.template.fingerprint)


def test_the_marker_that_ends_a_reply_stops_it_though_no_file_says_so(vocabularies):
    vocabulary = vocabularies["thinking"]
    end = vocabulary.marker("<|im_end|>")
    assert end not in vocabulary.stop_ids
    assert end in vocabulary.template.stop_ids & vocabulary.tuned().stop_ids & vocabulary.template.marker_ids


@pytest.mark.parametrize(
    ("kind", "chat", "cause"),
    [
        ("dated", Chat([QUESTION, ANSWER], TOOLS), "tool definitions"),
        ("dated", Chat([QUESTION, Message("assistant", "", tool_calls=[ToolCall("count", {})])]), "tool calls"),
        ("base", Chat([QUESTION, Message("tool", "7"), ANSWER]), "a tool's result"),
        ("bracketed", Chat([Message("system", "Be brief."), QUESTION, ANSWER]), "a system message"),
        ("bracketed", Chat([QUESTION, QUESTION, ANSWER]), "Turns must alternate"),
        ("dated", Chat([Message("user", "\ud83d"), ANSWER]), "not valid Unicode"),
    ],
)
def test_what_a_template_cannot_hold_is_refused(vocabularies, kind, chat, cause):
    for use in (vocabularies[kind].template.encode, vocabularies[kind].template.prompt):
        with pytest.raises(InputError, match=cause):
            use(chat)


def test_a_template_that_never_ends_a_reply_cannot_be_trained_on(tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = read_tokenizer_folder(write_tokenizer(tmp_path, "base", chat_template=source)).template
    with pytest.raises(InputError, match="stop token"):
        template.encode(Chat([QUESTION, ANSWER]))


DOUBLING = "{%% set n = namespace(x=%s) %%}{%% for _ in range(64) %%}{%% set n.x = %s %%}{%% endfor %%}{{ n.x }}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% if %}", "cannot be read"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too much work"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "too much work"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in range(99999) %}A line of a hundred thousand.{% endfor %}", "too much text"),
        (DOUBLING % ("'a'", "n.x ~ n.x"), "too much text"),
        (DOUBLING % ("'a'", "[n.x, n.x]"), "too much"),
        (DOUBLING % ("9", "n.x * n.x"), "too large a number"),
        ("{{ (1).to_bytes(10**12, 'big') }}", "unsafe"),
        ("{{ 'a' * 10**12 }}", "too much text"),
        ("{{ 9 ** (9 ** 9) }}", "too much text"),
        ("{{ 'a' | center(10**12) }}", "width"),
        ("{{ 'a'.ljust(10**12) }}", "width"),
        ("{{ '%999999999999d' % 1 }}", "width"),
        ("{{ '{:999999999999}'.format(1) }}", "width"),
        ("{% set a = 'a' * 999999 %}{{ a.replace('a', a) }}", "too much text"),
        ("{% set a = 'a' * 999999 %}{{ a | join(a) }}", "too much text"),
        ("{% set a = 'a' * 999999 %}{{ a.join(range(99999) | map('string')) }}", "too much text"),
    ],
)
def test_a_template_runs_within_limits(source, cause):
    with pytest.raises(InputError, match=cause):
        SandboxedTemplate(source).render({"messages": []})


def test_the_limits_leave_ordinary_templates_alone():
    source = "{% macro m() %}{{ caller() }}{% endmacro %}{% call m() %}{% filter upper %}a{% endfilter %}{% endcall %}"
    source += "{% set b | trim %} b {% endset %}{{ b }}{% generation %}{{ '**%s' % 1 }}{% endgeneration %}"
    source += "{{ '{}-{x}'.format(2, x=3) }}{% for a, b in {'k': 4}.items() %}{{ [a, b] | join('=') }}{% endfor %}"
    source += "{{ messages | map(attribute='content') | join('\n') | replace('\n', '  ') | indent(4) | length }}"
    assert SandboxedTemplate(source).render({"messages": [{"content": "a" * 998}] * 3000}) == "Ab**12-3k=42999998"
