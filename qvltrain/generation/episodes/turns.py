"""Plays a rank's episodes to their end, one turn of all of them at a time."""

import copy
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qvltrain.data.chat.template import Template
from qvltrain.errors import RowError
from qvltrain.generation.engine import RolloutEngine
from qvltrain.generation.episodes.episode import Episode
from qvltrain.generation.episodes.scheduler import MultiTurnScheduler
from qvltrain.generation.generate import Request
from qvltrain.generation.sampling import Sampling
from qvltrain.generation.user_code import UserCode, UserCodeError
from qvltrain.parallel.mesh import Mesh

MEDIA_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")


class Turns:
    def __init__(
        self,
        sampling: Sampling,
        max_turns: int | None,
        template: Template,
        engine: RolloutEngine,
        scheduler: MultiTurnScheduler | None,
        user_code: UserCode,
    ) -> None:
        self.max_turns, self.engine, self.scheduler, self.user_code = max_turns, engine, scheduler, user_code
        # A reply becomes part of the next prompt, where vLLM would take such a token for a picture.
        banned = MEDIA_TOKENS if scheduler is not None and template.architecture.vision is not None else ()
        self.sampling = dataclasses.replace(sampling, banned_ids=tuple(map(template.tokenizer.id_of, banned)))

    def play(self, episodes: Sequence[Episode], mesh: Mesh) -> None:
        """The mesh's ranks take equally many turns, and fail together."""
        active = list(episodes)

        def turn() -> int:
            self._generate(active)
            active[:] = self._answer(active)
            return len(active)

        if self.scheduler is not None:
            mesh.together(lambda: self._start(active))
        while any(mesh.together(turn)):
            pass

    def _generate(self, episodes: list[Episode]) -> None:
        alike = [list(group) for _, group in itertools.groupby(episodes, key=lambda episode: id(episode.context))]
        requests = [
            Request(group[0].context, [episode.next_seed() for episode in group], group[0].prompt.row)
            for group in alike
        ]
        completions = itertools.chain.from_iterable(self.engine.generate(requests, self.sampling))
        for episode, completion in zip(episodes, completions, strict=True):
            episode.add_reply(completion)

    def _start(self, episodes: list[Episode]) -> None:
        if not episodes:
            return
        for episode in episodes:
            episode.request.data_dict = copy.deepcopy(episode.request.data_dict)
        self._each("on_trajectory_start", [(episodes[0], [episode.request for episode in episodes])])
        for episode in episodes:
            self._checked(episode, "on_trajectory_start", episode.follow_request)

    def _answer(self, episodes: list[Episode]) -> list[Episode]:
        """Let the scheduler respond, and return the episodes that go on."""
        if self.scheduler is None:
            return []
        calls = [(e, e.request, e.last_reply(), len(e.replies)) for e in episodes]
        ends = [end or {} for end in self._each("on_turn_end", calls)]
        for episode, end in zip(episodes, ends):
            self._checked(episode, "on_turn_end", functools.partial(_take_result, episode, end))
        verdicts = iter(self._each("check_finished", [call for call, end in zip(calls, ends) if "done" not in end]))
        finished = [end["done"] if "done" in end else next(verdicts) for end in ends]
        calls = [call for call, done in zip(calls, finished) if not done and call[3] != self.max_turns]
        for (episode, *_), result in zip(calls, self._each("step", calls)):
            self._checked(episode, "step", functools.partial(_take_step, episode, result))
        return [episode for episode, *_ in calls if self._has_room(episode)]

    def _has_room(self, episode: Episode) -> bool:
        limit = self.engine.max_length
        episode.truncated = limit is not None and len(episode.context) + self.sampling.max_new_tokens > limit
        return not episode.truncated

    def _each(self, method: str, calls: Sequence[tuple]) -> list[Any]:
        """A call is an episode and the arguments. Asynchronous methods run side by side."""
        function = getattr(self.scheduler, method)
        started = [
            self._checked(episode, method, functools.partial(self.user_code.start, functools.partial(function, *rest)))
            for episode, *rest in calls
        ]
        return [self._checked(episode, method, result) for (episode, *_), result in zip(calls, started)]

    def _checked(self, episode: Episode, method: str, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except UserCodeError as error:
            problem = f"{method} {error}"
        except RowError as error:
            problem = f"after {method}: {error}"
        name = type(self.scheduler).__name__
        raise UserCodeError(f"grpo.multi_turn_scheduler: {name}: {problem}, on {episode.prompt.place}")


def _take_result(episode: Episode, result: Any) -> bool:
    """Says whether the scheduler gave the reply's tokens itself."""
    if not isinstance(result, Mapping):
        raise RowError(f"expected a dict as its result, got {result!r:.40}")
    infos = result.get("rollout_infos") or {}
    if not isinstance(infos, Mapping):
        raise RowError(f"rollout_infos: expected a dict, got {infos!r:.40}")
    episode.infos |= infos
    ids, mask = _whole_numbers(result, "response_token_ids"), _whole_numbers(result, "response_loss_mask")
    if ids is not None or mask is not None:
        episode.replace_reply(ids, mask)
    return ids is not None


def _whole_numbers(result: Mapping[str, Any], key: str) -> list[int] | None:
    given: Any = result.get(key)
    if given is None:
        return None
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, list | tuple) and all(isinstance(one, numbers.Real) and one % 1 == 0 for one in values):
        return [int(one) for one in values]
    raise RowError(f"{key}: expected a flat list of whole numbers, for this turn's reply; got {values!r:.40}")


def _take_step(episode: Episode, result: Any) -> None:
    # ms-swift 3 also took the request alone, or a pair of the request and the infos.
    if isinstance(result, tuple) and len(result) == 2:
        result = {"infer_request": result[0], "rollout_infos": result[1]}
    elif hasattr(result, "messages"):
        result = {"infer_request": result}
    replaced = _take_result(episode, result)
    episode.request = result.get("infer_request", episode.request)
    episode.follow_request(replaced)
