"""Prediction for the tasks whose model writes an answer."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Generator, Iterator

from qvltrain.config import Config
from qvltrain.config.rollout import RolloutConfig
from qvltrain.config.tasks import Generation
from qvltrain.data.files.rows import Row
from qvltrain.errors import RowError
from qvltrain.generation import generate
from qvltrain.generation.choice import check_rollout_settings, create_rollout_engine
from qvltrain.generation.metrics import Metrics
from qvltrain.generation.questions import Question
from qvltrain.generation.sampling import Sampling
from qvltrain.runtime.runtime import Runtime
from qvltrain.tasks.predictor import Example, Predictor

# vLLM refills its slots within one call. A call's pictures are all in memory, and a kill loses its answers.
ROWS_PER_VLLM_CALL = 1024


class _Serving(Config):
    """The rollout engines read `generation`, which here follows the `predict` section, whatever the task."""

    @property
    def generation(self) -> Generation:
        rollout, limit = RolloutConfig(**vars(self.predict)), self.validation.max_new_tokens
        return Generation(rollout, 1, limit, temperature=1.0, multi_turn=False, steps_per_rollout=1, key="predict")


class AnswerPredictor(Predictor):
    """Greedy decoding, as in validation."""

    columns = ("response", "labels")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.serving = _Serving(**vars(config))
        check_rollout_settings(self.serving)
        self.sampling = Sampling(config.validation.max_new_tokens, tuple(self.template.stop_ids), temperature=0.0)
        self.in_lockstep, self.sharded = config.predict.engine == "vllm", config.predict.tensor_parallel > 1

    @abstractmethod
    def question(self, row: Row) -> Question:
        """Raises RowError."""

    def metrics(self) -> Metrics:
        return Metrics(self.config)

    def encode(self, row: Row) -> Example:
        question = self.question(row)
        if question.columns.get("solution") == row.fields.get("solution"):
            row.take("solution")  # The metrics read it, so the model is not meant to.
        prompt, most = question.tokens(self.template), self.config.predict.max_model_len
        if most is not None and len(prompt) >= most:
            raise RowError(f"its {len(prompt)} tokens leave no room within predict.max_model_len ({most})")
        return Example([prompt], {"response": self.template.reply_prefix(question.prompt), "labels": question.answer})

    def run(self, runtime: Runtime, examples: Iterator[Example]) -> Generator[list[Example], None, None]:
        return (self._with_vllm if self.config.predict.engine == "vllm" else self._with_builtin)(runtime, examples)

    def _with_builtin(self, runtime: Runtime, examples: Iterator[Example]) -> Generator[list[Example], None, None]:
        waiting: dict[int, Example] = {}
        requests = (_request(waiting.setdefault(number, example)) for number, example in enumerate(examples))
        with runtime.engine.unsharded() as model:
            for answered in generate.Generator(model, self.config.batch.micro_tokens).stream(requests, self.sampling):
                yield [self._answered(waiting.pop(number), completion) for number, (completion,) in answered]

    def _with_vllm(self, runtime: Runtime, examples: Iterator[Example]) -> Generator[list[Example], None, None]:
        with contextlib.closing(create_rollout_engine(self.serving, runtime.engine, runtime.blueprint)) as engine:
            engine.sync()
            while True:
                batch = list(itertools.islice(examples, ROWS_PER_VLLM_CALL))
                completions = engine.generate(list(map(_request, batch)), self.sampling)
                yield [self._answered(example, completion) for example, (completion,) in zip(batch, completions)]

    def _answered(self, example: Example, completion: generate.Completion) -> Example:
        example.generated = completion.ids
        example.results["response"] += self.template.tokenizer.decode(completion.ids)
        return example


def _request(example: Example) -> generate.Request:
    """The example gives up its prompt, so that the pixels are freed after the prefill."""
    return generate.Request(example.sequences.pop(), row=example.number)
