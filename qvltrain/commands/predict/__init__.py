"""`qvltrain predict`: a line with the model's prediction for each row, and the metrics of those that have answers."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qvltrain.commands.predict.output import Output, model_and_settings
from qvltrain.commands.predict.rounds import predict_rows
from qvltrain.commands.predict.rows import InputRows
from qvltrain.commands.predict.scores import Scores
from qvltrain.commands.ranks import Rank, run_on_ranks
from qvltrain.commands.targets import jsonl_target, page_target, prepare_target
from qvltrain.config import ConfigSource
from qvltrain.config.load import load_inference_config
from qvltrain.config.rows_in_memory import RowsInMemory, as_entries
from qvltrain.errors import UserError
from qvltrain.tasks.answering import AnswerPredictor


def predict(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    input: Any,
    output: str | os.PathLike[str],
    html: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Write each row of `input` with its prediction, or go on with a file that an earlier call began.

    `input` takes what `data.val` does. `html` is a page of the worst rows. Returns `validation.metrics` of the rows
    that have answers.
    """
    config = load_inference_config(config, overrides)
    listed = [input] if isinstance(input, str | os.PathLike) else as_entries(input, "--input") or []
    sources = [source if isinstance(source, RowsInMemory) else str(source) for source in listed]
    page = None if html is None else page_target(html).absolute()
    return run_on_ranks(config, functools.partial(_predict, sources, jsonl_target(output), page))


def _predict(sources: list[str], target: Path, page: Path | None, rank: Rank) -> dict[str, float]:
    config, mesh = rank.config, rank.mesh
    predictor = pkgutil.resolve_name(config.spec.predictor)(config)
    answers = isinstance(predictor, AnswerPredictor)
    if page is not None and not answers:
        raise UserError(f"--html: the page shows written answers, and task {config.task} writes none")
    with contextlib.ExitStack() as stack:
        rows = stack.enter_context(contextlib.closing(InputRows(sources, config.data, mesh)))
        output = stack.enter_context(contextlib.closing(Output(target)))
        scores = stack.enter_context(contextlib.closing(Scores(predictor, page))) if answers else None

        def begin() -> int:
            read = [file.path for file in rows.files]
            prepare_target(target, "--output", read)
            if page is not None:
                prepare_target(page, "--html", [*read, target])
            if scores is not None:
                scores.check(rows)
            return output.open(model_and_settings(rank), rows)

        done = mesh.on_first(begin)
        if done:
            mesh.announce("%s has %s of %s rows already", target, f"{done:,}", f"{len(rows):,}")
        if done < len(rows):
            predict_rows(rank, predictor, rows, output, done)
        mesh.on_first(output.finish)
        return {} if scores is None else scores.of(rows, output, mesh)
