"""`qvltrain mine`: training rows with hard negatives, which an embedder finds."""

import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from qvltrain.checkpoint.files import partial_name, sync, writing
from qvltrain.commands.ranks import Rank, run_on_ranks
from qvltrain.commands.targets import jsonl_target, prepare_target
from qvltrain.config import Config, ConfigSource
from qvltrain.config.load import load_inference_config
from qvltrain.config.rows_in_memory import RowsInMemory, as_entries
from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.index import Index, load_indexes
from qvltrain.data.batches.loader import step_loader
from qvltrain.data.batches.steps import StepBuilder, schedule_of
from qvltrain.data.chat.encoder import encoder_for
from qvltrain.data.files.corpus import CorpusFolder, as_documents
from qvltrain.data.files.sources import Entry, open_entry
from qvltrain.errors import RunFault, UserError
from qvltrain.models.flops import FlopCounter
from qvltrain.models.network import TargetHead
from qvltrain.runtime.memory import forward_tokens
from qvltrain.tasks.embedding.collect import Collected, Collector, fill_passes
from qvltrain.tasks.embedding.mining import hard_negatives, mined_rows
from qvltrain.tasks.embedding.rows import EmbeddingEncoder
from qvltrain.tasks.embedding.spec import MINED_NEGATIVES, MINING_MARGIN, EmbeddingConfig
from qvltrain.training.bad_rows import BadRows


def mine(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    input: Any,
    output: str | os.PathLike[str],
    corpus: Any = None,
    negatives: int = MINED_NEGATIVES,
    margin: float = MINING_MARGIN,
) -> Path:
    """Write the rows of `input`, each with up to `negatives` more, and return the file.

    They come from `corpus`, or else from the rows' own documents. Both take what `data.train` does. A negative's cosine
    lies at least `margin` below that of the query's weakest positive.
    """
    config = load_inference_config(config, overrides)
    if not isinstance(config.settings, EmbeddingConfig):
        raise UserError(f"task: mine needs an embedder, with task: embedding; got {config.task}")
    if not isinstance(negatives, int) or negatives < 1:
        raise UserError(f"--negatives: expected a whole number from 1 up, got {negatives!r}")
    if not math.isfinite(margin):
        raise UserError(f"--margin: expected a difference of cosines, got {margin}")
    pairs, documents = _sources(input, "--input"), [] if corpus is None else _sources(corpus, "--corpus")
    target = jsonl_target(output)
    run_on_ranks(config, functools.partial(_mine, pairs, documents, target, negatives, margin))
    return target


def _sources(given: Any, flag: str) -> list[str]:
    listed = [given] if isinstance(given, str | os.PathLike) else as_entries(given, flag)
    if not listed:
        raise UserError(f"{flag}: it holds no rows")
    return [source if isinstance(source, RowsInMemory) else str(source) for source in listed]


def _mine(pairs: list[str], corpus: list[str], target: Path, count: int, margin: float, rank: Rank) -> None:
    mesh, encoder = rank.mesh, _MiningEncoder(rank.config, pairs, corpus)
    mesh.on_first(lambda: _check_target(target, encoder.sources))
    try:
        index = load_indexes(encoder)[1]
    except UserError as error:
        raise UserError(str(error).removeprefix("data.val: ")) from None
    collected = _embed(index, encoder, rank)
    if blank := int((collected.roles == "blank").sum()):
        mesh.announce("--corpus: documents left out for being empty: %d", blank, level=logging.WARNING)
    pool = ("document",) if corpus else ("positive", "negative")
    found = hard_negatives(collected, index.starts, pool, count, margin)
    mesh.on_first(lambda: _write(target, mined_rows(index, found, encoder.template)))
    mesh.announce("Wrote %d rows with %d new negatives to %s", len(found), sum(map(len, found.values())), target)
    if short := [len(negatives) for negatives in found.values() if len(negatives) < count]:
        message = "%d of %d rows got fewer than %d negatives, and %d got none. Lower --margin, or give more documents"
        mesh.announce(message, len(short), len(found), count, short.count(0), level=logging.WARNING)


class _MiningEncoder(EmbeddingEncoder):
    """Indexes the command's sources as validation data: in their order, and with all of each row's documents."""

    def __init__(self, config: Config, pairs: list[str], corpus: list[str]) -> None:
        data = dataclasses.replace(config.data, train=[], val=pairs, val_ratio=0.0, mix=[], mix_until="first_exhausted")
        settings = dataclasses.replace(config.settings, max_positives=None, max_negatives=None)
        super().__init__(
            dataclasses.replace(config, data=data, **{config.task: settings}), encoder_for(config).template
        )
        self.sources = [open_entry(source, data, "--input") for source in pairs]
        for source in corpus:
            folder = CorpusFolder.of(source, data)
            self.sources.append(folder.documents() if folder else as_documents(open_entry(source, data, "--corpus")))

    def entries(self, part: str) -> list[Entry]:
        return self.sources if part == "val" else []


def _check_target(target: Path, sources: list[Entry]) -> None:
    """Before the work, not after it."""
    prepare_target(target, "--output", (file.path for entry in sources for file in entry.files))
    try:
        partial_name(target).touch()
        partial_name(target).unlink()
    except OSError as error:
        raise UserError(f"--output: cannot write {target}: {error.strerror}") from None


def _embed(index: Index, encoder: EmbeddingEncoder, rank: Rank) -> Collected:
    config, mesh, device, architecture = rank.config, rank.mesh, rank.device, rank.blueprint.architecture
    bad_rows = BadRows(config.data.on_bad_row, mesh, None)
    bad_rows.report(index.skipped)
    runtime = rank.load(sharded=config.parallel.strategy in ("fsdp", "zero3"))
    collator = Collator(architecture.vision, always_pictures=runtime.engine.sharded)
    schedule, flops = schedule_of(index, config, training=False), FlopCounter(rank.blueprint)
    tokens = min(mesh.gather(forward_tokens(config.batch.micro_tokens, runtime.model)))
    steps = StepBuilder(index, schedule, encoder, collator, flops, mesh.rank, mesh.size, tokens)
    fill_passes(steps)
    numbers = range(1, steps.total_steps(-1, 1) + 1)
    loader = step_loader(steps, numbers, config.data, device.type == "cuda", rank.per_node)
    collector, quiet = Collector(index, architecture.text.hidden), mesh.rank or not config.trainer.enable_progress_bar
    for loaded in track(loader, "Embedding", console=Console(stderr=True), auto_refresh=False, disable=bool(quiet)):
        step, _ = bad_rows.settle(loaded, steps)
        for batch in step.micro_batches:
            placed = batch.to(device)
            collector.add(step, batch, runtime.forward(placed, TargetHead(placed, lambda hidden, head: hidden.float())))
    if not all(mesh.gather(collector.finite)):
        raise RunFault("the model gives vectors that are not finite; check its weights, or raise trainer.precision")
    return collector.finish(mesh, device)


def _write(target: Path, rows: Iterable[dict[str, Any]]) -> None:
    partial = partial_name(target)
    try:
        with writing(target):
            with open(partial, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            sync(partial)
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
