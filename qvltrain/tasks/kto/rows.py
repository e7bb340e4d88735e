"""KTO's rows: a conversation each, and whether its answer is a good one."""

from qvltrain.config import Config
from qvltrain.data.chat.conversation import Conversation, parse_conversation
from qvltrain.data.chat.feedback import VERDICTS, preference_columns
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files.columns import folded
from qvltrain.data.files.rows import Row
from qvltrain.data.values import as_flag
from qvltrain.errors import RowError, UserError
from qvltrain.tasks.preference.rows import AnswerEncoder, judged


class VerdictEncoder(AnswerEncoder):
    kinds = ("desirable", "undesirable")

    def __init__(self, config: Config, template: Template) -> None:
        if config.batch.rows == 1 and config.settings.estimates_kl:
            raise UserError(
                "batch.rows: KTO gives each prompt another row's answer, so a step needs two rows or more; "
                "kto.loss_type=apo_zero_unpaired does not"
            )
        super().__init__(config, template)

    def encode(self, row: Row) -> list[TokenSequence]:
        if (good := verdict(row)) is None:
            chosen, rejected = preference_columns(row)
            if rejected:
                raise RowError(f"{' and '.join(chosen + rejected)}: KTO cannot learn from a pair, which task dpo does")
            raise RowError("no label: expected true or false in that column, to which data.columns can rename another")
        return [self.answer(conversation_of(row), "chosen" if good else "rejected")]

    def kind(self, row: Row) -> str:
        return "desirable" if verdict(row) else "undesirable"

    def lost_thoughts(self, row: Row) -> int:
        return self.template.lost_thoughts(conversation_of(row))


def conversation_of(row: Row) -> Conversation:
    return judged(parse_conversation(row))


def verdict(row: Row) -> bool | None:
    names = [name for name, value in row.fields.items() if folded(name) in VERDICTS and value not in (None, "")]
    verdicts = {as_flag(row.take(name), name) for name in names}
    if len(verdicts) > 1:
        raise RowError(f"the columns {' and '.join(names)} contradict each other")
    return next(iter(verdicts), None)
