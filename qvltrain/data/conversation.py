"""A row's fields as a checked conversation."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qvltrain.data.rows import Row
from qvltrain.errors import RowError

ROLES = ("system", "user", "assistant")


@dataclass
class Message:
    role: str
    text: str
    weight: float = 1.0  # of an assistant's text as a label


@dataclass
class Conversation:
    messages: list[Message]  # without the system prompt
    system: str | None = None
    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    channel: str | None = None
    folder: Path = Path()


def parse_conversation(row: Row) -> Conversation:
    raw = row.fields.get("messages")
    if not isinstance(raw, list) or not raw:
        raise RowError("messages: expected a list of {role, content}")
    messages = [_parse_message(message, number) for number, message in enumerate(raw)]
    system = messages.pop(0).text if messages[0].role == "system" else row.fields.get("system")
    if not messages:
        raise RowError("messages: there is only a system prompt")
    images = row.fields.get("images") or []
    channel = row.fields.get("channel")
    return Conversation(
        messages,
        system,
        images=images if isinstance(images, list) else [images],
        channel=None if channel is None else str(channel),
        folder=row.folder,
    )


def _parse_message(message: Any, number: int) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise RowError(f"messages[{number}]: expected a role among {', '.join(ROLES)}")
    if not isinstance(message.get("content"), str):
        raise RowError(f"messages[{number}]: expected text as content, got {message.get('content')!r}")
    return Message(message["role"], message["content"], 0.0 if message.get("loss") is False else 1.0)
