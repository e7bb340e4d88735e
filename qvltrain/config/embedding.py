"""The `embedding` and `reranker` sections."""

from dataclasses import dataclass

from qvltrain.config.fields import option


@dataclass
class EmbeddingConfig:
    temperature: float = option(0.1, above=0)
    mrl_dims: dict[int, float] = option({}, at_least=0)


@dataclass
class RerankerConfig:
    max_negatives: int = option(7, at_least=0)
