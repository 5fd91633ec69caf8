"""From a float model to a calibrated `q4` one: text, then each matrix's bits, then the rounding itself."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import xxhash
from threadpoolctl import threadpool_limits

from gabctl import ops, threads
from gabctl.errors import InputError
from gabctl.formats import StoredModel, fingerprint, release
from gabctl.formats.memory_maps import arrays_of
from gabctl.model import ModelConfig, tensors
from gabctl.progress import ShowProgress, no_progress
from gabctl.quantize.bits import choose_bits
from gabctl.quantize.moments import NOT_FINITE, Walk, chunks
from gabctl.quantize.sensitivity import sensitivities
from gabctl.quantize.sites import Site, sites_of
from gabctl.quantize.text import choose_text, sample_text, text_shape

log = logging.getLogger(__name__)

_METHOD = b"1"  # part of the checksum. Raise it when the results change


def _round(bits: Mapping[str, int], site: Site) -> dict[str, ops.Quantized]:
    rounder, rounded = site.rounder(), {}
    for name, part in site.parts.items():
        pieces = (rounder.round(site.rescaled(name, rows), bits[name]) for rows in chunks(part.shape[0]))
        codes, scales, biases = map(np.concatenate, zip(*map(arrays_of, pieces), strict=True))
        rounded[name] = ops.Quantized(codes, scales, biases, part.shape[1])
        release(part)
    return rounded


class Calibrator:
    """For `formats.convert`. What the ids of the user's `documents` do not fill, the model samples itself."""

    def __init__(
        self, config: ModelConfig, documents: Iterable[np.ndarray] = (), progress: ShowProgress = no_progress
    ) -> None:
        self._given, self._progress = choose_text(documents, config), progress

    def checksum(self, stored: StoredModel) -> str:
        vocabulary = stored.vocabulary.fingerprint if stored.vocabulary else ""
        return xxhash.xxh64_hexdigest(_METHOD + (fingerprint(stored) + vocabulary).encode() + self._given.tobytes())

    def quantize(self, stored: StoredModel, bits: tuple[int, ...]) -> StoredModel:
        log.info("Calibrating, which takes minutes for a large model. --no-calibrate is quick, and loses much more.")
        # Each job multiplies on one thread, so the result is the same for any number of them.
        with threadpool_limits(1), ThreadPoolExecutor(threads.count()) as pool:
            text = self._text(stored)
            costs = sensitivities(stored, text, pool, self._progress)
            if not np.isfinite(sum(costs.values())):
                raise InputError(NOT_FINITE)
            weights = self._rounded(stored, text, choose_bits(stored.config, costs, bits), pool)
        stored.check()
        return replace(stored, weights=stored.weights | weights)

    def _text(self, stored: StoredModel) -> np.ndarray:
        count, length = text_shape(stored.config)
        if (missing := count - len(self._given)) == 0:
            return self._given
        if len(self._given):
            log.info(f"The text is shorter than {count * length:,} tokens, so the model's own samples fill it up.")
        with self._progress("Sampling text to calibrate on", missing * length, "tokens") as advance:
            return np.concatenate([self._given, sample_text(stored, (missing, length), advance)])

    def _rounded(
        self, stored: StoredModel, text: np.ndarray, bits: Mapping[str, int], pool: Executor
    ) -> dict[str, ops.Stored]:
        weights, rounded, table = dict[str, ops.Stored](), defaultdict(list), tensors(stored.config)
        for layer in Walk(stored, text, pool).layers("Rounding", self._progress):
            sites, changed = sites_of(stored, layer)
            weights |= changed
            for parts in pool.map(partial(_round, bits), sites):
                for name, part in parts.items():
                    rounded[name].append(part)
        return weights | {name: tuple(parts) if table[name].stacked else parts[0] for name, parts in rounded.items()}
