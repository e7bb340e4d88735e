"""Embedding training: contrastive and labelled-pair losses, at one width or several."""

import logging
from collections import defaultdict

import torch
from torch import Tensor

from qvltrain.data.batches.index import Index
from qvltrain.data.batches.steps import Step, schedule_of
from qvltrain.errors import UserError
from qvltrain.tasks.embedding.collect import Collector, fill_passes
from qvltrain.tasks.embedding.corpus import JudgedCorpus
from qvltrain.tasks.embedding.loss import cosines, infonce, labelled_pair_loss, shortened
from qvltrain.tasks.embedding.rows import corpus_folder
from qvltrain.tasks.retrieval.pairing import Member, Pairing, has_contrast
from qvltrain.tasks.retrieval.pooled import SCORES_PER_CHUNK, PooledModule
from qvltrain.tasks.retrieval.ranking import correlations, ranking_metrics
from qvltrain.training.callbacks.best import require_logged
from qvltrain.training.datamodule import DataModule
from qvltrain.training.tally import Tally


class EmbeddingModule(PooledModule):
    """A sequence's embedding is its last token's final hidden state, at unit length."""

    task = "embedding"
    _corpus: JudgedCorpus | None = None  # where `data.val` is one

    @property
    def full_width(self) -> int:
        return self.blueprint.architecture.text.hidden

    @property
    def widths(self) -> dict[int, float]:
        return self.config.settings.mrl_dims or {self.full_width: 1.0}

    # Set-up.

    def check_settings(self, data: DataModule, training: bool) -> None:
        if (widest := max(self.widths)) > self.full_width:
            raise UserError(f"embedding.mrl_dims: {widest} exceeds the model's width of {self.full_width}")
        super().check_settings(data, training)
        if training and self.config.settings.loss == "infonce":
            self._refuse_steps_without_negatives(data.indexes[0])

    def check_data(self, data: DataModule) -> None:
        super().check_data(data)
        settings, folder = self.config.settings, corpus_folder(self.config.data)
        if folder is None and settings.ignore_identical_ids:
            raise UserError("embedding.ignore_identical_ids: applies only where data.val is a corpus with qrels")
        if folder is not None and self._corpus is None:
            self._corpus = JudgedCorpus(data.indexes[1], folder.judgements(), settings)

    def check_monitor(self, metric: str, channels: list[str | None]) -> None:
        if self._corpus is not None:
            suffixes = [suffix for listed in self._suffixes().values() for suffix in listed]
            require_logged(metric, [f"val/{name}{end}" for end in suffixes for name in self._corpus.metric_names()])

    def plan_steps(self) -> None:
        super().plan_steps()
        if self._corpus is not None and self.data.val_steps is not None:
            fill_passes(self.data.val_steps)

    def setup_task(self, training: bool) -> None:
        super().setup_task(training)
        for warning in [] if self._corpus is None else self._corpus.warnings():
            self.mesh.announce("%s", warning, level=logging.WARNING)
        self.sums_pairs = self.config.settings.loss == "online_contrastive"
        if training and not self.widths.get(self.full_width):
            message = "embedding.mrl_dims leaves out the full width, %d, so the whole vector is not trained"
            self.announce(message, self.full_width, level=logging.WARNING)

    def _refuse_steps_without_negatives(self, index: Index) -> None:
        """Those that the index shows, before the run starts; rows that share their positive show only when read."""
        config, bare = self.config, index.rows["sequences"] == 2
        if not config.settings.in_batch_negatives and bare.all():
            raise UserError("embedding.in_batch_negatives: it is off and no row has a negative: nothing to contrast")
        schedule = schedule_of(index, config)
        assert config.trainer.max_epochs is not None
        for number in range(1, schedule.total_steps(config.trainer.max_steps, config.trainer.max_epochs) + 1):
            step = schedule.step(number)
            if len(step.rows) == 1 and bare[step.rows[0]] and not self.is_left_over(step, index):
                key = "batch.rows" if config.batch.rows else "batch.tokens"
                raise UserError(
                    f"{key}: step {number} has nothing to contrast, as its only row "
                    f"({index.file_and_line(step.rows[0])}) has no negative. "
                    f"Raise {key}, or add negative_messages"
                )

    # The loss.

    def pool(self, hidden: Tensor, head: Tensor) -> Tensor:
        return hidden.float()

    def scored_roles(self) -> tuple[str, ...]:
        return ("positive",) if self.config.settings.loss == "infonce" else ("positive", "negative")

    def can_contrast(self, rows: list[list[Member]]) -> bool:
        settings = self.config.settings
        return settings.loss != "infonce" or has_contrast(rows, settings.in_batch_negatives, settings.query_query)

    def pair_losses(self, outputs: Tensor, pairing: Pairing, pairs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self.config.settings
        units = {width: shortened(outputs, width) for width in self.widths}
        if settings.loss == "infonce":
            rivals = pairing.rivals(pairs, settings.in_batch_negatives)
            losses = {width: infonce(units[width], pairing, pairs, rivals, settings) for width in units}
        else:
            losses = {width: labelled_pair_loss(settings.loss, units[width], pairing, pairs) for width in units}
        total = torch.stack([weight * losses[width] for width, weight in self.widths.items()]).sum(0)
        return total, {f"dim{width}": losses[width] for width in settings.mrl_dims}

    # Validation.

    def start_validation(self) -> None:
        self._vectors: dict[bytes, Tensor] = {}
        self._documents: dict[bytes, int] = {}
        self._relevant: dict[bytes, set[int]] = defaultdict(set)
        self._scored_pairs: list[Tensor] = []
        self._collector = Collector(self.data.indexes[1], self.full_width) if self._corpus else None

    def evaluate_step(self, step: Step, tally: Tally) -> None:
        if self._collector is None:
            super().evaluate_step(step, tally)
            return
        for batch in step.micro_batches:
            self._collector.add(step, batch, self.outputs_of(batch, None))

    def remember(self, outputs: Tensor, rows: list[list[Member]], pairing: Pairing, tally: Tally) -> None:
        if self.config.settings.loss != "infonce":
            columns = [pairing.label, *(cosines(shortened(outputs, width), pairing) for width in self._suffixes())]
            self._scored_pairs.append(torch.stack(columns, 1).cpu()[pairing.is_document.cpu()])
            return
        vectors = iter(outputs.cpu())
        for row in rows:
            for member in row:
                self._vectors.setdefault(member.identity, next(vectors))
            for member in row[1:]:
                document = self._documents.setdefault(member.identity, len(self._documents))
                if member.role == "positive":
                    self._relevant[row[0].identity].add(document)

    def finish_validation(self) -> dict[str, float]:
        if self._corpus is not None and self._collector is not None:
            vectors, originals, _ = self._collector.finish(self.mesh, self.engine.device)
            by_width = self._corpus.metrics(vectors, originals, list(self._suffixes()))
        else:
            by_width = self._retrieval_metrics() if self._vectors else self._correlations()
        self._vectors, self._collector = {}, None
        return {
            name + suffix: value
            for width, metrics in by_width.items()
            for suffix in self._suffixes()[width]
            for name, value in metrics.items()
        }

    def _suffixes(self) -> dict[int, list[str]]:
        """The widths to evaluate, and how their metrics' names end."""
        suffixes = defaultdict(list, {self.full_width: [""]})
        for width in self.config.settings.mrl_dims:
            suffixes[width].append(f"/dim{width}")
        return suffixes

    def _correlations(self) -> dict[int, dict[str, float]]:
        if not self._scored_pairs:
            return {}
        labels, *columns = torch.cat(self._scored_pairs).unbind(1)
        return {width: correlations(column, labels) for width, column in zip(self._suffixes(), columns)}

    def _retrieval_metrics(self) -> dict[int, dict[str, float]]:
        """Each distinct query ranks all distinct documents of the validation data. The ranks share out the queries."""
        device, settings = self.engine.device, self.config.settings
        corpus = torch.stack([self._vectors[identity] for identity in self._documents]).to(device)
        mine = list(self._relevant)[self.mesh.rank :: self.mesh.size]
        tallies = {width: Tally() for width in self._suffixes()}
        chunk = max(1, SCORES_PER_CHUNK // len(corpus))
        for start in range(0, len(mine), chunk):
            queries = mine[start : start + chunk]
            relevant, itself = torch.zeros(2, len(queries), len(corpus), dtype=torch.bool)
            for number, query in enumerate(queries):
                relevant[number, list(self._relevant[query])] = True
                if query in self._documents:
                    itself[number, self._documents[query]] = True
            vectors = torch.stack([self._vectors[query] for query in queries]).to(device)
            # A query that is also another row's document would find itself first.
            relevant, left_out = relevant.to(device), (itself & ~relevant).to(device)
            for width, tally in tallies.items():
                scores = (shortened(vectors, width) @ shortened(corpus, width).t()).masked_fill(left_out, -torch.inf)
                for name, values in ranking_metrics(scores, relevant, settings.recall_at, settings.ndcg_at).items():
                    tally.add(name, values.double().sum(), len(queries))
        return {width: tally.reduce(self.mesh.gather)[0] for width, tally in tallies.items()}
