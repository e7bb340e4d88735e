"""A record as one line of a JSONL file that we write."""

import json
from typing import Any

# JSON allows these raw, but many readers take them for line ends.
LINE_BREAKS = {chr(code): f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def json_line(record: Any) -> bytes:
    line = json.dumps(record, ensure_ascii=False)
    for raw, escaped in LINE_BREAKS.items():
        line = line.replace(raw, escaped)
    return f"{line}\n".encode(errors="backslashreplace")
