"""Measuring each model, and comparing it with the first. No more than two are in memory at once."""

from collections.abc import Callable, Sequence
from pathlib import Path

from gabctl.cli import output
from gabctl.cli.evaluate.questions import Marks, Quiz
from gabctl.cli.evaluate.report import Result, figures_of
from gabctl.cli.evaluate.text import Ratios, Text
from gabctl.formats import LoadedModel, load_model
from gabctl.infer.estimates import Ratio
from gabctl.ops import Dtype


def measure_models(
    models: Sequence[tuple[str, Path]],
    dtype: Dtype | None,
    text: Text | None,
    quiz: Quiz | None,
    preferred: Callable[[LoadedModel], Ratio] | None,
) -> tuple[list[Result], list[Marks]]:
    """Each model's figures, and its marks if there is a quiz."""
    first = load_model(models[0][1], dtype)
    marks = [quiz.mark(first)] if quiz else []
    preferences = [preferred(first)] if preferred else []
    first_scores: Ratios | None = None
    scores: list[Ratios] = []
    for name, path in models[1:]:
        model = load_model(path, dtype)
        if text and text.same_tokens(first.vocabulary, model.vocabulary):
            shared, own = text.compare(first, model)
            first_scores = first_scores or shared
        elif own := text.score(model) if text else {}:
            output.say(f"{name} reads the data as other tokens than {models[0][0]}, so only bits per byte compare.")
        scores.append(own)
        marks += [quiz.mark(model)] if quiz else []
        preferences += [preferred(model)] if preferred else []
        del model
    scores.insert(0, first_scores or (text.score(first) if text else {}))

    results: list[Result] = []
    for index, (name, _) in enumerate(models):
        ratios, figures = marks[index][:2] if quiz else ({}, {})
        scores[index] |= ratios
        if preferences:
            scores[index]["preferred"] = preferences[index]
            figures = figures | {"pairs": int(preferences[index].counts.sum())}
        baseline = {
            key: ratio for key, ratio in scores[0].items() if index and (key != "loss" or "kl" in scores[index])
        }
        results.append({"model": name} | figures_of(scores[index], baseline) | figures)
    return results, marks
