from dataclasses import replace

import numpy as np
import pytest

from gabctl import ops
from gabctl.formats import load_model
from gabctl.infer.conversation import Conversation, TooLongError
from gabctl.infer.engine import PROMPT_CHUNK, Engine
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Message
from tests.infer import models

GREEDY = Settings(temperature=0, max_tokens=8)


@pytest.fixture
def model(tmp_path, backend):
    return load_model(models.chaotic(tmp_path / "m.safetensors", 700))


def engine_for(model, slots=1):
    return Engine(model.transformer, model.vocabulary, slots)


def prompts(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(0, 256, length).tolist() for length in lengths]


def finish(engine, prompt, settings=GREEDY, **more):
    return next(engine.finish_all([Reply(engine.vocabulary, prompt, settings, **more)]))


def test_batched_replies_equal_uncached_ones_and_keep_their_order(model):
    asked = prompts(1, 30, PROMPT_CHUNK + 9, 2, 17, 5, 64)
    asked += [asked[1], asked[6][:40] + asked[4]]
    limits = [8, 3, 2, 8, 1, 5, 8, 8, 8]
    replies = [Reply(model.vocabulary, p, replace(GREEDY, max_tokens=n)) for p, n in zip(asked, limits, strict=True)]
    done = [reply.tokens for reply in engine_for(model, 4).finish_all(replies)]
    assert done == [models.uncached(model, prompt, limit) for prompt, limit in zip(asked, limits, strict=True)]


def test_a_seed_gives_one_text_alone_or_batched_and_on_either_back_end(model):
    settings = Settings(seed=3, max_tokens=20)
    alone = [finish(engine_for(model), prompt, settings).tokens for prompt in prompts(4, 9, 20)]
    together = engine_for(model, 2).finish_all(Reply(model.vocabulary, p, settings) for p in prompts(4, 9, 20))
    assert [reply.tokens for reply in together] == alone
    with ops.use_definitions(False):
        other = load_model(model.path)
        assert finish(engine_for(other), prompts(4)[0], settings).tokens == alone[0]
    assert finish(engine_for(model), prompts(4)[0], settings, variant=1).tokens != alone[0]


def test_samples_of_one_prompt_read_it_once(model):
    replies = list(engine_for(model, 3).finish_all(Reply(model.vocabulary, prompts(50)[0], GREEDY) for _ in range(3)))
    assert [reply.cached for reply in replies] == [0, 49, 49]
    assert [reply.tokens for reply in replies] == [models.uncached(model, prompts(50)[0], 8)] * 3


@pytest.mark.parametrize("slots", [2, 12])
def test_twins_draw_what_they_would_alone_and_what_they_share_is_computed_once(model, slots, monkeypatch):
    settings, asked = Settings(seed=1, top_k=2, max_tokens=6, speculate=False), prompts(30, 5)
    alone = [[finish(engine_for(model), p, settings, variant=n).tokens for n in range(6)] for p in asked]
    groups = [[Reply(model.vocabulary, p, settings, variant=n) for n in range(6)] for p in asked]
    engine, fed, extend = engine_for(model, slots), [], model.transformer.extend
    monkeypatch.setattr(model.transformer, "extend", lambda *a, **k: fed.append(a[1].size) or extend(*a, **k))
    for group in groups:
        engine.start(*group)
        fed.clear()
        while engine.busy:
            engine.step()
        if group is groups[0] and slots > len(group):
            assert sum(fed) == 30 + len({tuple(tokens[:n]) for tokens in alone[0] for n in range(1, 6)}) < 30 + 6 * 5
    assert [[reply.tokens for reply in group] for group in groups] == alone
    assert len(set(map(tuple, alone[0]))) > 2


def test_cancelling_a_reply_or_its_twin_leaves_the_other_twins_running(model):
    engine, group = engine_for(model, 2), [Reply(model.vocabulary, prompts(20)[0], GREEDY) for _ in range(4)]
    engine.start(*group)
    for cancelled in group[2], group[0]:
        engine.step()
        engine.cancel(cancelled)
    while engine.busy:
        engine.step()
    whole = models.uncached(model, prompts(20)[0], 8)
    assert [reply.tokens for reply in group] == [whole[:2], whole, whole[:1], whole]


def test_two_conversations_keep_their_caches_though_they_start_alike(model):
    engine, (system, first, second, more) = engine_for(model, 2), prompts(40, 10, 10, 5)
    finish(engine, system + first)
    assert finish(engine, system + second).cached == 40
    for own in first, second:
        reply = finish(engine, system + own + more)
        assert reply.cached == 50
        assert reply.tokens == models.uncached(model, system + own + more, 8)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_cancelled_reply_frees_its_slot_and_disturbs_no_other(model, steps):
    engine, asked = engine_for(model, 2), prompts(20, 12, 9)
    leaving, staying, waiting = replies = [Reply(model.vocabulary, prompt, GREEDY) for prompt in asked]
    for reply in replies:
        engine.start(reply)
    for _ in range(steps):
        engine.step()
    engine.cancel(leaving)
    while engine.busy:
        engine.step()
    assert (leaving.finish, len(leaving.tokens)) == ("cancelled", steps)
    assert [staying.tokens, waiting.tokens] == [models.uncached(model, prompt, 8) for prompt in asked[1:]]


def test_the_definitions_start_a_step_before_the_last_token_is_read(model, backend):
    engine, seen = engine_for(model), []
    reply, extend = Reply(model.vocabulary, [1, 2, 3], replace(GREEDY, max_tokens=4)), model.transformer.extend
    model.transformer.extend = lambda *given, **named: seen.append(len(reply.tokens)) or extend(*given, **named)
    list(engine.finish_all([reply]))
    assert seen == ([0, 0, 1, 2] if backend == "definitions" else [0, 1, 2, 3])


def test_prompt_logprobs_are_the_models_own_across_chunks(model):
    engine, asked = engine_for(model, 2), prompts(PROMPT_CHUNK + 30, 11)
    finish(engine, asked[1])  # a cached prefix must not hide its tokens
    replies = [Reply(model.vocabulary, prompt, GREEDY, logprobs=2, score_prompt=True) for prompt in asked]
    for reply in engine.finish_all(replies):
        ids = [*reply.prompt, *reply.tokens]
        expected, found = (
            models.log_softmax(model, ids)[:-1],
            (reply.prompt_logprobs + reply.token_logprobs)[: len(ids) - 1],
        )
        np.testing.assert_allclose([c.logprob for c in found], expected[range(len(found)), ids[1:]], atol=1e-4)
        np.testing.assert_allclose([c.top[1][1] for c in found], np.sort(expected)[:, -2], atol=1e-4)


def test_a_chat_equals_an_uncached_one_after_undo_interruption_and_overflow(tmp_path, backend):
    model = load_model(models.chaotic(tmp_path / "m.safetensors", 96))
    engine, chat = engine_for(model), Conversation(model.vocabulary, 96, [Message("system", "Be brief.")])

    def turn(question, steps=99):
        chat.ask(question)
        prompt = chat.prompt(8)
        reply = Reply(model.vocabulary, prompt.ids, GREEDY, room=prompt.room, chat=True)
        stream = engine.stream(reply)
        list(zip(range(steps), stream, strict=False))
        stream.close()
        chat.record(reply)
        assert reply.tokens == models.uncached(model, prompt.ids, min(steps, 8))
        assert model.vocabulary.decode(prompt.ids).startswith(b"<|user|>Be brief.\n\n")
        return prompt, reply

    first, reply = turn("Who is there?")
    assert turn("And you?")[1].cached >= len(first.ids) + len(reply.tokens) - 1
    chat.undo()
    turn("And the king?", steps=3)
    assert not turn("Go on.")[0].dropped
    for _ in range(4):
        prompt, _ = turn("What then, my lord?")
    assert prompt.dropped and prompt.room >= 8
    chat.ask("word " * 90)
    with pytest.raises(TooLongError):
        chat.prompt(8)


@pytest.mark.parametrize("slots", [1, 3])
def test_a_prefix_is_reused_only_for_its_owner(model, slots):
    engine, prompt = engine_for(model, slots), prompts(50)[0]
    replies = (Reply(model.vocabulary, prompt, GREEDY, owner=owner) for owner in ["a", "a", "b", None, None])
    assert [reply.cached for reply in engine.finish_all(replies)] == [0, 49, 0, 0, 49]


def test_a_seed_of_minus_one_is_random(model):
    first, second = (finish(engine_for(model), [1], Settings(seed=-1, temperature=9, max_tokens=12)) for _ in range(2))
    assert first.tokens != second.tokens
