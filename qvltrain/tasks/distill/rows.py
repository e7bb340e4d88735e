"""Distillation's rows: dialogues, or mere prompts where the student writes every answer."""

from qvltrain.config import Config
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files.rows import Row
from qvltrain.errors import RowError
from qvltrain.tasks.dialogue.rows import DialogueEncoder


class DistillEncoder(DialogueEncoder):
    def __init__(self, config: Config, template: Template) -> None:
        super().__init__(config, template)
        self.needs_answers = self.packed = config.settings.lmbda < 1

    def encode(self, row: Row) -> list[TokenSequence]:
        if not self.needs_answers:
            return [self.prompt(row)]
        try:
            return super().encode(row)
        except RowError as error:
            if self.question(row).answer is not None:
                raise
            raise RowError(f"{error}; with distill.lmbda=1 the student writes every answer") from None

    def prompt(self, row: Row) -> TokenSequence:
        """Raises RowError."""
        return self.question(row).tokens(self.template)

    def settings(self) -> bool:
        return self.needs_answers

    def lost_thoughts(self, row: Row) -> int:
        return super().lost_thoughts(row) if self.needs_answers else 0
