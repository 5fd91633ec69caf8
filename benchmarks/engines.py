"""`gabctl serve` beside llama.cpp and ik_llama.cpp, on the same models and the same text.

gabctl is timed by a client, with default sampling and without speculation, which the peers' programs lack.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.clients import Server, Timed
from benchmarks.harness import Contender, Figure, Measure, Row, Sample, warmed
from benchmarks.open_models import TRAINED, UNTUNED, OpenModel
from benchmarks.workloads import CLIENT_REPLY, CLIENTS, DEPTH, OPENING, PROMPT, REPLY, passages
lazy from gabctl.formats import open_model_file, read_tensors

_KINDS = {"q8": ("Q8_0",), "q4": ("Q4_K_M", "Q4_0")}  # the peers' types that stand beside each of gabctl's


class _Endless(Server):
    """Its replies never stop early."""

    def __init__(self, model: OpenModel, dtype: str, slots: int) -> None:
        super().__init__(model.rounded(dtype), "--no-speculate", "--parallel", slots)
        self._bias = dict.fromkeys(model.vocabulary().stop_ids, -100)

    def reply(self, prompt: np.ndarray, tokens: int) -> Timed:
        return self.complete(prompt.tolist(), tokens, logit_bias=self._bias)


def _bytes_per_token(model: OpenModel, dtype: str) -> float:
    """The weights that a step reads: all but the experts that the token does not go to."""
    path = model.rounded(dtype)
    config = open_model_file(path).config
    used = config.experts_per_token / config.experts if config.experts else 1
    return sum(tensor.nbytes * (used if ".experts." in name else 1) for name, tensor in read_tensors(path)[0].items())


def alone(model: OpenModel, dtype: str) -> Measure:
    server, prompts = _Endless(model, dtype, 1), passages(model.text_ids(), PROMPT)
    gigabytes = _bytes_per_token(model, dtype) / 1e9

    def measure() -> Sample:
        prompt = next(prompts)
        wait, rate = server.reply(prompt, 1).wait, server.reply(prompt[:OPENING], REPLY + 1).rate
        return {"prompt": PROMPT / wait, "decode": rate, "bandwidth": rate * gigabytes}

    return warmed(measure)


def deep(model: OpenModel) -> Measure:
    server, prompt = _Endless(model, "q8", 1), model.text_ids()[:DEPTH]
    return warmed(lambda: server.reply(prompt, REPLY + 1).rate)


def together(model: OpenModel) -> Measure:
    """All the clients' tokens over the time from the first request to the last reply, prompts included."""
    server, openings = _Endless(model, "q8", CLIENTS), passages(model.text_ids(), OPENING)

    def measure() -> float:
        prompts = [next(openings) for _ in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = list(pool.map(lambda prompt: server.reply(prompt, CLIENT_REPLY), prompts))
        took = max(reply.ended for reply in replies) - min(reply.began for reply in replies)
        return sum(reply.tokens for reply in replies) / took

    return warmed(measure)


def write_files(model: OpenModel, dtype: str) -> None:
    model.text_ids()
    model.rounded(dtype)
    for kind in _KINDS[dtype]:
        model.gguf(kind)


def _rate(model: OpenModel, job: str, ratio: float, quantity: str = "value", kind: str = "") -> Figure:
    return Figure(f"{model.title}, {job}", "tokens/s", ratio, quantity=quantity, against=f"*{kind}*")


def _alone_row(
    name: str, model: OpenModel, dtype: str, figures: list[Figure], *more: Contender, avx2: bool = False
) -> Row:
    ours = Contender("gabctl", partial(alone, model, dtype), peers.AVX2 if avx2 else {})
    rivals = [peer for kind in _KINDS[dtype] for peer in peers.engines("alone", model, kind, avx2=avx2)]
    return Row(f"{name}-{model.name}", figures, ours, [*rivals, *more], partial(write_files, model, dtype), rounds=3)


def _ahead(model: OpenModel, setting: str) -> list[Figure]:
    return [_rate(model, f"{setting}: prompt", 1, "prompt"), _rate(model, f"{setting}: decode", 1, "decode")]


def _trained_rows(model: OpenModel) -> list[Row]:
    q8 = [
        _rate(model, f"8 bits: {PROMPT}-token prompt", 2, "prompt"),
        _rate(model, "8 bits: decode", 1.2, "decode"),
        Figure(f"{model.title}, 8 bits: or else, weights read", "GB/s", share=0.9, quantity="bandwidth"),
    ]
    q4 = [
        _rate(model, f"4 bits: {PROMPT}-token prompt", 2, "prompt", "Q4_K_M"),
        _rate(model, "4 bits: the same, beside Q4_0", 1, "prompt", "Q4_0"),
        _rate(model, "4 bits: decode", 1.3, "decode", "Q4_K_M"),
    ]
    loads = (
        ("deep", deep, _rate(model, f"8 bits: decode at depth {DEPTH:,}", 1.5)),
        ("clients", together, _rate(model, f"8 bits: {CLIENTS} clients", 2)),
    )
    return [
        _alone_row("q8", model, "q8", q8, peers.MEMORY),
        _alone_row("q4", model, "q4", q4),
        *(
            Row(
                f"{name}-{model.name}",
                [figure],
                Contender("gabctl", partial(workload, model)),
                peers.engines(workload.__name__, model, "Q8_0"),
                partial(write_files, model, "q8"),
                rounds=3,
            )
            for name, workload, figure in loads
        ),
    ]


def avx2_rows(model: OpenModel) -> list[Row]:
    return [
        _alone_row(f"avx2-{dtype}", model, dtype, _ahead(model, f"{dtype[1]} bits, all held to AVX2"), avx2=True)
        for dtype in _KINDS
    ]


def rows() -> list[Row]:
    return [
        *(row for model in TRAINED for row in _trained_rows(model)),
        _alone_row("q8", UNTUNED, "q8", _ahead(UNTUNED, "8 bits")),
        *(row for model in TRAINED if peers.has_more_than_avx2() for row in avx2_rows(model)),
    ]
