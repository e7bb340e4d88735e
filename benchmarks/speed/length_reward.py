"""A reward that varies between completions, so that every GRPO group has a gradient."""


def length_modulo_seven(completions: list[str], **columns: object) -> list[float]:
    return [float(len(text) % 7) for text in completions]
