"""The loss on DATA, and the divergence between two models on it."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from gabctl.cli import output
from gabctl.cli.evaluate.training_data import HeldOut
from gabctl.data import Continuation, Document, Reading, is_shard_folder, open_shards, read_documents
from gabctl.errors import GabError, InputError
from gabctl.formats import LoadedModel
from gabctl.infer import scoring
from gabctl.infer.estimates import Ratio, mix
from gabctl.tokenizer import Vocabulary

Ratios = dict[str, Ratio]


class _Source(NamedTuple):
    """Documents that can be read any number of times."""

    read: Callable[[], Iterator[Document]]
    tokens: int  # to score
    lacking: Counter[str]  # characters that the vocabulary cannot write


def _joined(sources: list[_Source]) -> _Source:
    readers, tokens, lacking = zip(*sources, strict=True)
    return _Source(lambda: chain.from_iterable(read() for read in readers), sum(tokens), sum(lacking, Counter()))


class Text(ExitStack):
    """DATA, in which every token counts alike, or a run's held-out splits, which count by their shares of its mix."""

    def __init__(self, data: list[str] | HeldOut, reading: Reading, window: int | None, stride: int | None) -> None:
        super().__init__()
        held_out = data if isinstance(data, HeldOut) else HeldOut(data, [], None)
        self._names, self._shares, self._trained_window = held_out
        self._reading, self._chosen_window, self._stride = reading, window, stride
        self._encoded: dict[object, _Source] = {}
        self._folders = [open_shards(name) for name in self._names if is_shard_folder(name)]
        self._files = [name for name in self._names if not is_shard_folder(name)]
        if self._reading.chat and (plain := [shards.path for shards in self._folders if not shards.chat]):
            raise InputError(f"{plain[0]} holds plain text, which has no replies to score. Leave out --chat.")

    def same_tokens(self, first: Vocabulary, second: Vocabulary) -> bool:
        """Whether both turn the data into the same ids, so that figures for each token compare."""
        return self._encoding(first) == self._encoding(second)

    def _encoding(self, vocabulary: Vocabulary) -> tuple[object, ...]:
        return vocabulary.fingerprint, vocabulary.template.fingerprint if self._reading.chat else vocabulary.start_ids

    def score(self, model: LoadedModel) -> Ratios:
        def measure(source: _Source, **shared: Any) -> list[Ratios]:
            score = scoring.score_documents(model.transformer, source.read(), window=self._window(model), **shared)
            return [score.charged(source.lacking)._asdict()]

        return self._measure(model, measure)[0]

    def compare(self, first: LoadedModel, second: LoadedModel) -> tuple[Ratios | None, Ratios]:
        """The first's scores, if they come free, and the second's with its divergence from the first."""
        windows = self._window(first), self._window(second)

        def measure(source: _Source, **shared: Any) -> list[Ratios]:
            models = first.transformer, second.transformer
            a, b, kl, same = scoring.compare_documents(*models, source.read(), window=min(windows), **shared)
            return [*(score.charged(source.lacking)._asdict() for score in (a, b)), {"kl": kl, "top_agreement": same}]

        for shards in self._folders:
            shards.require_vocabulary(first.vocabulary, first.path)
        a, b, divergence = self._measure(second, measure)
        return a if windows[0] <= windows[1] else None, (
            b if windows[1] <= windows[0] else self.score(second)
        ) | divergence

    def _window(self, model: LoadedModel) -> int:
        context = model.config.context
        if self._trained_window and not self._chosen_window and (self._stride or 0) <= self._trained_window:
            return scoring.window_for(context, min(self._trained_window, context), self._stride)
        return scoring.window_for(context, self._chosen_window, self._stride)

    def _measure(self, model: LoadedModel, measure: Callable[..., list[Ratios]]) -> list[Ratios]:
        sources = self._sources(model)
        sizes = scoring.token_sizes(model.vocabulary, markers=not (self._folders or self._reading.chat))
        with output.progress("Scoring", sum(source.tokens for source in sources), "tokens") as advance:
            parts = [
                measure(source, sizes=sizes, stride=self._stride, advance=advance)
                for source in (sources if self._shares else [_joined(sources)])
            ]
        return [
            {name: mix([part[name] for part in of_parts], self._shares or [1]) for name in of_parts[0]}
            for of_parts in zip(*parts, strict=True)
        ]

    def _sources(self, model: LoadedModel) -> list[_Source]:
        sources = []
        for shards in self._folders:
            shards.require_vocabulary(model.vocabulary, model.path)
            lacking = Counter(shards.manifest.val_lacking)
            read = partial(scoring.held_out, shards)
            sources.append(_Source(read, shards.val.scored_tokens, lacking))
        if self._files:
            if (encoding := self._encoding(model.vocabulary)) not in self._encoded:
                self._encoded[encoding] = self._encode_files(model.vocabulary)
            sources.append(self._encoded[encoding])
        elif not any(shards.val.tokens for shards in self._folders):
            raise GabError(
                f"{self._names[0]} holds nothing out, so there is nothing to score. Name other text: gabctl eval DATA"
            )
        return sources

    def _encode_files(self, vocabulary: Vocabulary) -> _Source:
        """Read them into a temporary file, so that progress has a total and a bad record shows before hours of work."""
        file = self.enter_context(TemporaryFile())  # noqa: SIM115
        lacking, count, tokens = Counter[str](), 0, 0
        for read in read_documents(self._files, vocabulary, self._reading, lacking=lacking):
            pickle.dump(document := scoring.with_start(vocabulary, read), file)
            count += 1
            if document.scored is None:
                tokens += len(document.ids) - (not isinstance(document, Continuation))
            else:
                tokens += int(document.scored.sum())

        def read_back() -> Iterator[Document]:
            file.seek(0)
            return (pickle.load(file) for _ in range(count))

        return _Source(read_back, tokens, lacking)
