"""Columns that judge a row's answer: preference pairs, and verdicts on one answer or on its steps."""

import contextlib
import re

from qvltrain.data.chat.messages import role_of
from qvltrain.data.files import columns
from qvltrain.data.files.rows import Row
from qvltrain.data.values import structured
from qvltrain.errors import RowError

_ANSWER = "(?:response|message|conversation|output|completion|answer|text|image|video)s?"
CHOSEN, REJECTED = (
    re.compile(rf"(?:{side})(?:[_-]?{_ANSWER})?|{_ANSWER}[_-]?(?:{side})")
    for side in ("chosen|preferred", "rejected|(?:non[_-]?|dis)preferred")
)
VERDICTS = ("label", "kto_tag")
FALSE, TRUE = ("false", "0", "0.0"), ("true", "1", "1.0")


def objection(row: Row) -> str | None:
    """Why the row is not simply an example to imitate, and how it can become one."""
    names = {name: columns.folded(name) for name in row.fields if name not in columns.KNOWN or name in VERDICTS}
    for name in (name for name, folded in names.items() if folded in VERDICTS):
        if (verdict := _spelled(row.fields[name])) in TRUE:
            row.take(name)
        elif verdict in FALSE:
            return (
                f"{name}: {verdict} marks an answer to avoid, which SFT would learn and task kto would not; "
                f"if the column means something else, drop it with data.columns: {{{name}: _}}"
            )
    if row.fields.get("completions") and row.fields.get("labels"):
        return "completions and labels judge an answer step by step; for SFT, join the good steps into a response"
    chosen, rejected = preference_columns(row)
    if not (chosen or rejected):
        return None
    renames = dict.fromkeys(chosen + rejected, columns.DROPPED) | (_as_example(row, chosen[0]) if chosen else {})
    return (
        f"{' and '.join(chosen + rejected)}: SFT cannot learn from a preference, which task dpo does; "
        "to train on the better answer alone, "
        f"set data.columns: {{{', '.join(f'{old}: {new}' for old, new in renames.items())}}}"
    )


def preference_columns(row: Row) -> tuple[list[str], list[str]]:
    """Those that hold a chosen answer, and those that hold a rejected one."""
    filled = [name for name, value in row.fields.items() if value not in (None, "", [], {})]
    chosen, rejected = (
        [name for name in filled if name not in columns.KNOWN and side.fullmatch(columns.folded(name))]
        for side in (CHOSEN, REJECTED)
    )
    # Alone, a number or a truth value is a score or a flag; in a pair it is an answer.
    if not (chosen and rejected) and not any(_is_answer(row.fields[name]) for name in chosen + rejected):
        return [], []
    return chosen, rejected


def _spelled(value: object) -> str:
    return str(value).strip().lower()


def _is_answer(value: object) -> bool:
    """And not a flag or a score."""
    return isinstance(value, str | list | dict) and bool(value) and _spelled(value) not in FALSE + TRUE


def _as_example(row: Row, chosen: str) -> dict[str, str]:
    """The renames that make the chosen answer the row's own."""
    if asked := columns.nested_columns(row.fields, ("input.messages", "input.tools")):
        return {chosen: "response"} | {path: path.removeprefix("input.") for path in asked}
    answer = row.fields[chosen]
    with contextlib.suppress(RowError):
        answer = structured(answer)
    if isinstance(answer, list) and "user" in map(role_of, answer):
        return {chosen: "messages"}
    return {chosen: "response" if any(map(row.fields.get, columns.MESSAGES + columns.QUERY)) else "text"}
