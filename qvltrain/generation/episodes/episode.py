"""One completion under way: its tokens, which only ever grow, and the messages that a scheduler and rewards see."""

import copy
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qvltrain.data.chat.chat_form import entry_of, turns_of
from qvltrain.data.chat.conversation import Conversation, parse_conversation
from qvltrain.data.chat.pieces import END, Piece
from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.data.chat.template import Template
from qvltrain.data.files.columns import IMAGES, VIDEOS
from qvltrain.data.files.rows import Row
from qvltrain.data.media.locate import LONGEST_PATH
from qvltrain.data.values import as_list
from qvltrain.errors import RowError
from qvltrain.generation.episodes.prompts import split_answer
from qvltrain.generation.episodes.scheduler import Reply, ReplyMessage, TurnRequest
from qvltrain.generation.episodes.trajectory import Pixels, Trajectory, joined, section
from qvltrain.generation.generate import Completion
from qvltrain.generation.rewards.scorer import Sample


@dataclass
class Prompt:
    row: int
    place: str  # file and line
    tokens: TokenSequence
    conversation: Conversation
    columns: dict[str, Any]

    @classmethod
    def of(cls, row: int, place: str, tokens: TokenSequence, source: Row, template: str = "checkpoint") -> "Prompt":
        conversation, answer = split_answer(source, template)
        return cls(row, place, tokens, conversation, reward_columns(source, answer))


def reward_columns(row: Row, answer: str | None) -> dict[str, Any]:
    """With media under their standard names. The row's own answer stands in for a missing solution."""
    columns = {name: value for name, value in row.fields.items() if name not in ("completions", "self")}
    for standard, other in (IMAGES, VIDEOS):
        if not columns.get(standard) and columns.get(other):
            columns[standard] = as_list(columns[other])
    return columns | ({"solution": answer} if answer is not None and columns.get("solution") is None else {})


class Episode:
    def __init__(self, prompt: Prompt, template: Template, seed: list[int]) -> None:
        self.prompt, self.template, self.seed = prompt, template, seed
        self.name = "-".join(map(str, seed))
        self.context = prompt.tokens  # What the next reply continues.
        self.earlier: list[TokenSequence] = []  # Contexts that the scheduler has since rewritten.
        self.follows_prompt = True
        self.replies: list[list[int]] = []
        self.truncated = False
        self.infos: dict[str, Any] = {}

        conversation = prompt.conversation
        system = template.config.system if conversation.system is None else conversation.system
        messages = [{"role": "system", "content": system}] if system else []
        if template.config.template == "swift":
            messages += [{"role": message.role, "content": message.text} for message in conversation.messages]
        else:
            messages += map(entry_of, turns_of(conversation.messages))
        images = [self._located(image) for image in conversation.images]
        self.request = TurnRequest(messages, images, list(conversation.videos), prompt.columns, self.name)
        self._note_request()

    def next_seed(self) -> int:
        """Depends on which completion and turn this is, and not on the rank that samples it."""
        return int(np.random.SeedSequence([*self.seed, len(self.replies)]).generate_state(1)[0])

    def add_reply(self, completion: Completion) -> None:
        self.replies.append(list(completion.ids))
        self.truncated = not completion.finished
        self.before_reply = self.context
        self.reply = _tokens(completion.ids, np.ones(len(completion.ids)), completion.log_probs)
        self.reply.picks = completion.picks
        self.context = joined(self.context, self.reply)

        text, messages = self.template.tokenizer.decode(completion.ids), self.request.messages
        if messages[-1]["role"] == "assistant":
            messages[-1]["content"] += text
        else:
            text = self.template.reply_prefix(self.prompt.conversation) + text
            messages.append({"role": "assistant", "content": text})
        self.text, self.added_text = messages[-1]["content"], text
        self._note_request()

    def last_reply(self) -> Reply:
        """As a scheduler sees it. Its dict for each token is too slow to build where there is none."""
        log_probs = {"content": [{"logprob": value} for value in self.reply.values["sampled"].tolist()]}
        return Reply(ReplyMessage(self.added_text), list(self.replies[-1]), self.finish_reason, log_probs)

    @property
    def finish_reason(self) -> str:
        return "length" if self.truncated else "stop"

    def replace_reply(self, ids: list[int] | None, mask: list[int] | None) -> None:
        """Without a mask, only the tokens that the policy did sample carry loss."""
        sampled = self.reply.ids
        new = sampled if ids is None else np.array(ids, np.int64)
        if mask is not None and (len(mask) != len(new) or not set(mask) <= {0, 1}):
            raise RowError(f"response_loss_mask: expected a 0 or 1 for each of the {len(new)} tokens of the reply")
        if ((new < 0) | (new >= self.template.architecture.text.vocabulary)).any():
            raise RowError("response_token_ids: an id is outside the model's vocabulary")
        common = min(len(new), len(sampled))
        kept = int(np.cumprod(new[:common] == sampled[:common]).sum())
        written = _tokens(new[kept:], np.zeros(len(new) - kept), np.full(len(new) - kept, np.nan))
        self.reply = joined(section(self.reply, 0, kept), written)
        self.reply.weights[:] = np.arange(len(new)) < kept if mask is None else mask
        self.context = joined(self.before_reply, self.reply)

    def follow_request(self, reply_replaced: bool = False) -> None:
        """Bring the tokens up to date with whatever the scheduler did to the request. Raises RowError."""
        request, (messages, images, videos) = self.request, self.noted
        for name, kind in {"messages": list, "images": list, "videos": list, "data_dict": dict}.items():
            if not isinstance(value := getattr(request, name, None), kind):
                raise RowError(f"infer_request.{name}: expected a {kind.__name__}, got {value!r:.40}")
        given = request.messages
        if not (given and all(isinstance(one, dict) and {"role", "content"} <= one.keys() for one in given)):
            raise RowError("infer_request.messages: expected a list of {role, content}")
        # An empty last reply asks for the one before it to be continued.
        if request.messages[-1]["role"] == "assistant" and not request.messages[-1]["content"]:
            del request.messages[max(len(messages), len(request.messages) - 1) :]
        known = len(messages)
        history, added = request.messages[:known], request.messages[known:]
        new_images, new_videos = request.images[len(images) :], request.videos[len(videos) :]
        media_kept = request.images[: len(images)] == images and request.videos[: len(videos)] == videos
        if not self.replies:
            if history != messages or added or not media_kept or new_images or new_videos:
                self._start_again()
        elif media_kept and (suffix := _text_added(messages, history, reply_replaced)) is not None:
            self._extend(suffix, added, new_images, new_videos, reply_replaced)
        else:
            self._start_again()
        self._note_request()

    def sample(self) -> Sample:
        columns = {
            "messages": self.request.messages,
            "response_token_ids": self.replies,
            "finish_reason": self.finish_reason,
            "is_truncated": self.truncated,
            "rollout_infos": self.infos | {"num_turns": len(self.replies)},
        }
        names = {"prompt_id": self.prompt.place, "request_id": self.name}
        columns = names | self.prompt.columns | self.request.data_dict | columns
        return Sample(self.prompt.place, self.text, columns, self.request.images)

    def trajectory(self, scored: Sample) -> Trajectory:
        parts = [*self.earlier, self.context]
        # What follows a part's last reply has no bearing on the loss.
        parts = [section(part, 0, int(np.flatnonzero(part.weights).max(initial=-1)) + 1) for part in parts]
        if self.follows_prompt:
            parts[0] = section(parts[0], len(self.prompt.tokens))
        messages = [{"role": m["role"], "content": str(m["content"])} for m in self.noted[0]]
        facts = self.truncated, len(self.replies), scored.rewards, scored.fault, messages
        return Trajectory(self.prompt.row, parts, self.follows_prompt, *facts)

    def _note_request(self) -> None:
        request = self.request
        self.noted = copy.deepcopy(request.messages), list(request.images), list(request.videos)

    def _located(self, image: Any) -> Any:
        """A path that the scheduler can open from the working folder."""
        if isinstance(image, str) and len(image) <= LONGEST_PATH:
            for folder in (Path(), Path(self.template.config.media_root or "."), *self.prompt.conversation.folders):
                if os.path.isfile(path := folder.expanduser() / image):
                    return str(path)
        return image

    def _extend(self, suffix: str, messages: list[dict], images: list, videos: list, reply_replaced: bool) -> None:
        if (images or videos) and not messages:
            raise RowError("a new picture needs a new user or tool message")
        if messages and messages[-1]["role"] == "assistant":
            raise RowError("the last new message must be a user's or a tool's")
        template, context = self.template, self.context
        if (suffix or not messages) and not reply_replaced and context.ids[-1] in template.stop_ids:
            # The reply goes on, so its stop token goes.
            context = section(context, 0, len(context) - 1)
        if suffix:
            context = joined(context, template.assemble([(suffix, 0.0)]))
        if messages:
            turns = self._turns(messages, images, videos)
            context = joined(context, section(turns, int(context.ids[-1] == turns.ids[0])))
        self.context = context

    def _turns(self, messages: list[dict], images: list, videos: list) -> TokenSequence:
        """The end of a reply, further messages, and the opening of the next reply."""
        opening = [{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]
        if isinstance(messages[0]["content"], str):
            # Media without a tag belong to this turn, not to the conversation's first.
            text = "".join(message["content"] for message in messages if isinstance(message["content"], str))
            tags = "<image>" * (len(images) - text.count("<image>")) + "<video>" * (len(videos) - text.count("<video>"))
            messages = [messages[0] | {"content": tags + messages[0]["content"]}, *messages[1:]]
        end = self.template.tokenizer.id_of(END.name)
        closed = np.count_nonzero(self.template.dialogue(self._conversation(opening, [], [])).ids == end)
        whole = self.template.prompt(self._conversation(opening + messages, images, videos))
        return _with_pixels(section(whole, int(np.flatnonzero(whole.ids == end)[closed - 1])))

    def _start_again(self) -> None:
        """Earlier replies stay with the context that they were sampled in; here they are text without loss."""
        request = self.request
        if self.replies:
            self.earlier.append(self.context)
        else:
            self.follows_prompt = False
        conversation = self._conversation(request.messages, request.images, request.videos)
        ending: list[Piece] | None = None
        if conversation.messages[-1].role == "assistant":
            ending = [(conversation.messages.pop().text, 0.0)]
        conversation.objects = self.prompt.conversation.objects
        self.context = _with_pixels(self.template.prompt(conversation, ending))

    def _conversation(self, messages: list[dict], images: list, videos: list) -> Conversation:
        original = self.prompt.conversation
        new = parse_conversation(Row({"messages": messages, "images": images, "videos": videos}, Path()))
        return dataclasses.replace(new, folders=original.folders, tools=original.tools, options=original.options)


def _tokens(ids: Any, weights: Any, log_probs: Any) -> TokenSequence:
    values = {"sampled": np.asarray(log_probs, np.float32)}
    return TokenSequence(np.asarray(ids, np.int64), np.asarray(weights, np.float32), values=values)


def _text_added(before: list[dict], after: list[dict], reply_replaced: bool) -> str | None:
    """What was appended to the last reply and is not yet among the tokens; None after any other change."""
    if len(after) != len(before) or after[:-1] != before[:-1]:
        return None
    old, new = before[-1]["content"], after[-1]["content"]
    if reply_replaced:
        return ""
    return new[len(old) :] if isinstance(new, str) and new.startswith(old) else None


def _with_pixels(sequence: TokenSequence) -> TokenSequence:
    copies = {media: Pixels.of(media) for media in {span.media for span in sequence.spans}}
    return dataclasses.replace(sequence, spans=[dataclasses.replace(s, media=copies[s.media]) for s in sequence.spans])
