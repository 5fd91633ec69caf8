"""Speculative decoding changes how many steps a reply takes, and nothing else."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from gabctl.formats import load_model
from gabctl.infer.constraints import Constraint
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.infer.speculation import Drafter, Guess, Planner
from tests.infer import models
from tests.infer.schemas import SCHEMAS
from tests.infer.test_engine import engine_for, finish, prompts


def seen(reply):
    return reply.tokens, reply.pieces, reply.finish, [one.logprob for one in reply.token_logprobs]


def assert_same(found, plain, backend):
    """The kernels give the same bits. The definitions give the same tokens, in float32."""
    assert seen(found)[:3] == seen(plain)[:3]
    np.testing.assert_allclose(seen(found)[3], seen(plain)[3], rtol=0, atol=0 if backend == "kernels" else 1e-4)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8"])
@pytest.mark.parametrize("slots", [1, 5])
def test_drafts_that_are_right_or_wrong_leave_every_reply_as_it_was(tmp_path, monkeypatch, backend, dtype, slots):
    if backend != "kernels" and dtype != "f32":
        pytest.skip("only the kernels round alike for any number of tokens")
    model = load_model(models.open_model(tmp_path / "m", "thinking", context=48), dtype)
    usual = Settings(seed=2, max_tokens=24, speculate=False)
    kinds = [
        replace(usual, temperature=0, max_tokens=50),  # past the context
        replace(usual, repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=1),
        replace(usual, stop=["er", "q"]),
        replace(usual, think_budget=5),
        replace(usual, constraint=Constraint.json(model.vocabulary, SCHEMAS[1]), max_tokens=32),
    ]
    asked = prompts(3, 4, 5, 6, 7)
    asked[3].append(model.vocabulary.template.trace.open)

    def run(**changes):
        replies = (
            Reply(model.vocabulary, prompt, replace(settings, **changes), chat=True, logprobs=0)
            for prompt, settings in zip(asked, kinds, strict=True)
        )
        return list(engine_for(model, slots).finish_all(replies))

    plain, random = run(), np.random.default_rng(0)
    texts = [[*reply.prompt, *reply.tokens] for reply in plain]

    def guess(self, text, most):
        known = next((one for one in texts if one[: len(text)] == text.tolist()), [])
        ids = [token if random.random() < 0.8 else 7 for token in [*known[len(text) :], *[7] * most][:most]]
        return Guess(ids, [0.99**index for index in range(most)])

    monkeypatch.setattr(Drafter, "guess", guess)
    monkeypatch.setattr(Planner, "_cost", lambda *_: 0.5)
    for found, expected in zip(drafted := run(speculate=True), plain, strict=True):
        assert_same(found, expected, backend)
    assert all(0 < reply.accepted < reply.drafted for reply in drafted)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_mixtures_logits_have_the_same_bits_in_a_step_with_drafts(tmp_path, dtype):
    transformer = load_model(models.chaotic(tmp_path / "m.safetensors", 256), dtype).transformer
    ids = mx.array(prompts(32)[0], mx.int32)

    def logits(rows):
        caches = [transformer.new_cache()]
        steps = (transformer.extend(caches, ids[at : at + rows], [rows], every_place=True) for at in range(0, 32, rows))
        return np.concatenate([np.array(step) for step in steps])

    np.testing.assert_array_equal(logits(16), logits(1))


def test_a_reply_that_repeats_itself_takes_few_steps_unless_the_flag_is_off(gabctl, tmp_path, monkeypatch, backend):
    path, steps, note = models.endless(tmp_path / "m.safetensors"), [], Planner.note
    monkeypatch.setattr(Planner, "note", lambda self, rows, _: steps.append(rows) or note(self, rows, 1 + rows / 10))
    run = "chat", "-m", path, "--max-tokens", 120, "--json"
    plain = gabctl(*run, "--no-speculate", stdin="Hi").json
    assert set(steps) <= {1}
    assert gabctl(*run, stdin="Hi").json == plain
    assert sum(rows - 1 for rows in steps) > 80


def test_the_cache_is_right_for_the_next_prompt_after_a_stop_inside_a_draft(tmp_path, monkeypatch, backend):
    model = load_model(models.chaotic(tmp_path / "m.safetensors", 256))
    prompt, engine = prompts(20)[0], engine_for(model)
    tokens = models.uncached(model, prompt, 6)
    monkeypatch.setattr(Drafter, "guess", lambda _, text, most: Guess([*tokens[1:4], *[9] * 8], [1.0] * 11))
    reply = finish(engine, prompt, Settings(temperature=0, max_tokens=3))
    assert (reply.tokens, reply.accepted) == (tokens[:3], 1)
    monkeypatch.undo()
    longer = [*prompt, *tokens[:4], 9, 9, 5]
    assert finish(engine, longer).tokens == models.uncached(model, longer, 8)


def speed_up(prompt, reply, row_cost, first_use=4):
    """Play a reply through the drafter and the planner, with steps of a known cost."""
    text, at, drafter, planner, spent, used = (
        np.array([*prompt, *reply]),
        len(prompt),
        Drafter(),
        Planner(timed=True, mixture=False),
        0,
        {1},
    )
    while at < len(text):
        draft = planner.choose({0: drafter.guess(text[:at], min(len(text) - at - 1, 15))}, 1).get(0, [])
        cost = 1 + row_cost * len(draft) + first_use * (len(draft) + 1 not in used)
        used.add(len(draft) + 1)
        planner.note(len(draft) + 1, cost)
        spent += cost
        for guessed in [*draft, None]:
            drafter.learn(token := text[at])
            at += 1
            if token != guessed:
                break
    return len(reply) / spent


def test_copying_pays_and_drafts_stop_where_they_would_not():
    random = np.random.default_rng(0)
    prompt = random.integers(0, 1000, 500)
    edited = np.where(random.random(500) < 0.03, 1000, prompt)
    assert speed_up(prompt, edited, row_cost=0.18) > 2
    assert speed_up(prompt, random.integers(0, 6, 500), row_cost=0.18) > 0.97  # matches everywhere, by chance
    assert speed_up(prompt, random.integers(0, 1000, 500), row_cost=0.18) == 1
    assert speed_up(prompt, edited, row_cost=1) > 0.95
