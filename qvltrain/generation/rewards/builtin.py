"""The scorers that `grpo.rewards` and `validation.metrics` know by name."""

import functools
import importlib.util
import itertools
import re
import threading
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from qvltrain.data.files.columns import nested_columns

REPETITION_WORDS = 3
ANLS_THRESHOLD = 0.5
_NAME_THE_KEY = "name the key with the answer, as in data.columns: {column.key: solution}"

Box = tuple[float, float, float, float]
_NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"
# [x1, y1, x2, y2], or (x1,y1),(x2,y2)
_BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:\)\s*,\s*\(|,){_NUMBER},{_NUMBER}[\])]")
_NO_BOXES = re.compile(r"(```(json)? ?)?(\[ ?\])?( ?```)?")
_ONE_NUMBER = re.compile(r"[-+]?\$?(\d{1,3}(,\d{3})+|\d+|(?=\.\d))(\.\d+)?([eE][-+]?\d+| ?/ ?\d+| ?%)?")
_DELIMITED = re.compile(r"\$\$?[^$]+\$\$?|\\\(.+\\\)|\\\[.+\\\]")
_COMMAND = re.compile(r"\\(begin|end)\{\w+\}|\\[a-zA-Z]+")


def accuracy(completions: list[str], solution: list[Any], **_: Any) -> list[float | None]:
    """1 where the answer equals the solution, or one of a list of solutions, as text or as mathematics."""
    return [
        None if known is None else float(any(_is_right(_reply(text), _reply(one)) for one in _solutions(known)))
        for text, known in zip(completions, solution)
    ]


def exact_match(completions: list[str], solution: list[Any], **_: Any) -> list[float | None]:
    """1 where the reply is the solution, or one of a list, but for surrounding white space."""
    return [
        None if known is None else float(_after_thought(text) in map(_after_thought, _solutions(known)))
        for text, known in zip(completions, solution)
    ]


def anls(completions: list[str], solution: list[Any], **_: Any) -> list[float | None]:
    """DocVQA's normalised Levenshtein similarity to the nearest solution, without case. Half or less counts as 0."""

    def similarity(*texts: str) -> float:
        distance = Levenshtein.normalized_distance(*(" ".join(_answer(text).lower().split()) for text in texts))
        return 1 - distance if distance < ANLS_THRESHOLD else 0.0

    return [
        None if known is None else max((similarity(text, one) for one in _solutions(known)), default=0.0)
        for text, known in zip(completions, solution)
    ]


def cer(completions: list[str], solution: list[Any], **_: Any) -> list[float | None]:
    """The character error rate: edits over the solution's characters. Less is better."""
    return [
        None if known is None else _rate(character_edits(text, known)) for text, known in zip(completions, solution)
    ]


def minus_cer(completions: list[str], solution: list[Any], **_: Any) -> list[float | None]:
    """`cer` as a reward, of which more must be better."""
    return [None if rate is None else -rate for rate in cer(completions, solution)]


def character_edits(completion: str, solution: Any) -> tuple[int, int]:
    """The edits from the nearest of the solutions, and that one's length."""
    answer, known = _answer(completion), map(_answer, _solutions(solution) or [""])
    return min(((Levenshtein.distance(answer, one), len(one)) for one in known), key=_rate)


def think_then_answer(completions: list[str], **_: Any) -> list[float]:
    """1 for <think>…</think><answer>…</answer> with nothing before or after, and no tag twice."""
    return [
        float(
            all(text.count(tag) == 1 for tag in ("<think>", "</think>", "<answer>", "</answer>"))
            and bool(re.fullmatch(r"<think>.*</think>\s*<answer>.*</answer>", text, re.DOTALL))
        )
        for text in completions
    ]


def iou(completions: list[str], solution: list[Any], **_: Any) -> list[float | None]:
    """Intersection over union of the best-matching pairs of boxes; a missing or surplus box scores zero."""
    return [
        None if known is None else _matched_overlap(boxes_in(text), _known_boxes(known))
        for text, known in zip(completions, solution)
    ]


def repetition(completions: list[str], **_: Any) -> list[float]:
    """Minus the share of word triples that have occurred before."""
    rewards = []
    for words in (text.lower().split() for text in completions):
        grams = list(zip(*(words[offset:] for offset in range(REPETITION_WORDS))))
        rewards.append(len(set(grams)) / len(grams) - 1 if grams else 0.0)
    return rewards


def builtin_rewards(limit: int, soft_cache_length: int | None) -> dict[str, Callable[..., Any]]:
    """For completions of at most `limit` tokens."""
    slope = soft_cache_length or limit

    def length(completions: list[str], response_token_ids: list[list[list[int]]], **_: Any) -> list[float]:
        """Falls from 0 to -1 over the last `soft_cache_length` tokens before the limit."""
        shares = ((limit - slope - sum(map(len, turns))) / slope for turns in response_token_ids)
        return [max(-1.0, min(0.0, share)) for share in shares]

    comparing = {"accuracy": accuracy, "exact_match": exact_match, "anls": anls, "cer": minus_cer, "iou": iou}
    return comparing | {"format": think_then_answer, "repetition": repetition, "length": length}


def mapping_fault(reward: str, solution: Any) -> str | None:
    """Why the built-in reward of that name could make nothing of a solution that holds a mapping."""
    readers: dict[str, Callable[[Any], object]] = dict.fromkeys(("accuracy", "exact_match", "anls", "cer"), _solutions)
    read = (readers | {"iou": _known_boxes}).get(reward)
    try:
        if read is not None and _holds_mapping(solution):
            read(solution)
    except ValueError as error:
        return str(error)
    return None


@functools.cache
def has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def _reply(text: str) -> str:
    """What follows the thought, whose opener may stand in the prompt. A thought that was cut off has no reply."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _after_thought(text: str) -> str:
    """Of a text that is compared letter by letter. Only one that opens with a thought has one."""
    return _composed(_reply(text) if text.lstrip().startswith("<think>") else text).strip()


def _composed(text: str) -> str:
    """Qwen's tokenizers join letters and accents, so a model writes them joined, however a file stores them."""
    return unicodedata.normalize("NFC", text)


def _answer(text: str) -> str:
    """The same, or what its answer tags hold."""
    reply = _after_thought(text)
    return reply if (tagged := _tagged(reply)) is None else tagged.strip()


def _rate(edits_and_length: tuple[int, int]) -> float:
    return edits_and_length[0] / max(1, edits_and_length[1])


def _holds_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and any(map(_holds_mapping, value)))


def _unwrapped(solution: Any) -> Any:
    """verl's `reward_model` holds the solution as `ground_truth`."""
    return nested_columns({"solution": solution}, ["solution.ground_truth"]).get("solution.ground_truth", solution)


def _solutions(solution: Any) -> list[str]:
    solution = _unwrapped(solution)
    if _holds_mapping(solution):
        raise ValueError(f"the solution {solution!r:.60} holds a mapping; {_NAME_THE_KEY}")
    return [str(one) for one in (solution if isinstance(solution, list) else [solution])]


def _tagged(text: str) -> str | None:
    """The last tags count: a model may spell the format out before it answers."""
    _, opened, answer = text.rpartition("</answer>")[0].rpartition("<answer>")
    return answer.partition("</answer>")[0] if opened else None


def _boxed(text: str) -> str | None:
    _, opened, rest = text.rpartition("\\boxed{")
    depths = itertools.accumulate({"{": 1, "}": -1}.get(character, 0) for character in rest)
    return next((rest[:place] for place, depth in enumerate(depths) if depth < 0), None) if opened else None


def _bare_answer(text: str) -> str:
    text = _composed(_tagged(text) or text)
    return " ".join((_boxed(text) or text).split()).removesuffix(".")


def _as_mathematics(text: str) -> str | None:
    """The bare answer for math-verify, if all of it is mathematics. From prose it would pick any number."""
    bare = _bare_answer(text)
    if _ONE_NUMBER.fullmatch(bare) or _DELIMITED.fullmatch(bare):
        return bare
    has_words = re.search(r"[^\W\d_]{3}", _COMMAND.sub(" ", bare))
    return f"${bare}$" if (_boxed(text) or re.search(r"[\\^=]", bare)) and not has_words else None


def _is_right(completion: str, solution: str) -> bool:
    if _bare_answer(completion).casefold() == _bare_answer(solution).casefold():
        return True
    answer, known = _tagged(completion), _as_mathematics(solution)
    # Outside answer tags only LaTeX counts, or any number in the reasoning would.
    if known is None or not has_math_verify() or (answer is None and not re.search(r"[$\\]", completion)):
        return False
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limits rest on signals.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    read = functools.partial(parse, extraction_mode="first_match", parsing_timeout=seconds)
    latex = [LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)]
    given = read(completion, latex) if answer is None else read(_as_mathematics(answer) or answer.strip())
    return verify(read(known), given, timeout_seconds=seconds)


def boxes_in(text: str) -> list[Box]:
    reply = _reply(text)
    corners = (map(float, match) for match in _BOX.findall(_tagged(reply) or reply))
    return [(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)) for x1, y1, x2, y2 in corners]


def _known_boxes(solution: Any) -> list[Box]:
    solution = _unwrapped(solution)
    boxes = _boxes_within(solution)
    if not boxes and not _NO_BOXES.fullmatch(_bare_answer(_reply(str(solution)))):
        raise ValueError(f"the solution {solution!r:.60} has no box; write [x1, y1, x2, y2], or [] for none")
    return boxes


def _boxes_within(value: Any) -> list[Box]:
    """Of a mapping, such as Qwen's {"bbox_2d": …, "label": …}, just one key may hold boxes."""
    if not _holds_mapping(value):
        return boxes_in(str(value))
    parts = [
        boxes for part in (value.values() if isinstance(value, Mapping) else value) if (boxes := _boxes_within(part))
    ]
    if isinstance(value, Mapping) and len(parts) > 1:
        raise ValueError(f"the solution {value!r:.60} is a mapping with boxes under several keys; {_NAME_THE_KEY}")
    return [box for boxes in parts for box in boxes]


def _overlap(a: Box, b: Box) -> float:
    shared = max(0.0, min(a[2], b[2]) - max(a[0], b[0])) * max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    # A policy can write a number too long for a float.
    return shared / union if 0 < union < float("inf") else 0.0


def _matched_overlap(given: Sequence[Box], known: Sequence[Box]) -> float:
    if not given and not known:
        return 1.0
    pairs = sorted(((_overlap(a, b), i, j) for i, a in enumerate(given) for j, b in enumerate(known)), reverse=True)
    total, used_given, used_known = 0.0, set(), set()
    for overlap, i, j in pairs:
        if i not in used_given and j not in used_known:
            total += overlap
            used_given.add(i)
            used_known.add(j)
    return total / max(len(given), len(known))
