"""The built-in engine's state on the device: a fixed number of slots, each decoding one sequence after another."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.schedule import first_fit
from qvltrain.data.chat.sequence import UNROUTED, TokenSequence
from qvltrain.generation.sampling import Sampling, sample
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.layers.sublayer import Decoding, Heirs, Sublayer
from qvltrain.models.network import Network
from qvltrain.runtime.recorder import recorder
from qvltrain_kernels.decode import DecodeLayout
from qvltrain_kernels.dispatch import triton_runs_on

Uploaded = TypeVar("Uploaded", Tensor, MicroBatch)


@dataclass
class Arrival:
    """A prompt, with the room that it has been given."""

    prompt: TokenSequence
    row: int
    seeds: Sequence[int]
    slots: list[int]  # one for each seed
    start: int  # in the prompts' cache


class Slots:
    """Every tensor keeps its shape and its address, so one recorded step serves whichever sequences are in the slots.

    A slot that has finished goes through the step like the others, and none of its tokens changes.
    """

    def __init__(self, model: Network, sampling: Sampling, count: int, prompt_tokens: int) -> None:
        self.model, self.sampling, self.device = model, sampling, model.head_weight.device
        self.count, self.prompt_tokens, length = count, prompt_tokens, sampling.max_new_tokens
        self.caches = [mixer.decode_cache(prompt_tokens, count, length) for mixer in model.language.mixers()]

        zeros = functools.partial(torch.zeros, device=self.device)
        self.stop_ids, self.banned_ids = self._longs(sampling.stop_ids), self._longs(sampling.banned_ids)
        self.uniforms = zeros(length, count, dtype=torch.float64)
        self.tokens, self.log_probs = zeros(length, count, dtype=torch.long), zeros(length, count, dtype=torch.float32)
        self.first_positions, self.newest = zeros(count, dtype=torch.long), zeros(count, dtype=torch.long)
        self.finished = torch.ones(count, dtype=torch.bool, device=self.device)
        self.layout = DecodeLayout(zeros(count, dtype=torch.int32), zeros(count, dtype=torch.int32), self.newest)
        self.picks: Tensor | None = None
        if sampling.keeps_picks and (mixture := (text := model.architecture.text).mixture):
            self.picks = zeros(length, count, text.layers, mixture.picks, dtype=torch.int16)
        sublayers = (layer for layer in model.language.modules() if isinstance(layer, Sublayer))
        waits = any(layer.waits_for_host(self.device, model.head_weight.dtype) for layer in sublayers)
        self.recordable = self.device.type == "cuda" and triton_runs_on(self.device) and not waits
        self.warm = False
        self.replay: Callable[[], None] | None = None

    def fill(self, arrivals: list[Arrival], prefill_tokens: int) -> None:
        """Prefill each prompt once, and draw the first token of each of its sequences.

        It does not wait for the device, so the step's graph is recorded while the prefill runs.
        """
        prompt_of = [number for number, arrival in enumerate(arrivals) for _ in arrival.slots]
        hidden = self._prefill(arrivals, prefill_tokens)[self._longs(prompt_of)]
        slots = self._longs([slot for arrival in arrivals for slot in arrival.slots])
        for tensor, values in (
            (self.layout.prompt_starts, [arrival.start for arrival in arrivals]),
            (self.layout.prompt_lengths, [len(arrival.prompt) for arrival in arrivals]),
            (self.first_positions, [int(arrival.prompt.positions().max()) + 1 for arrival in arrivals]),
        ):
            tensor[slots] = self._longs([values[number] for number in prompt_of]).to(tensor.dtype)
        seeds, length = [seed for arrival in arrivals for seed in arrival.seeds], self.sampling.max_new_tokens
        drawn = np.stack([np.random.RandomState(seed).random_sample(length) for seed in seeds], axis=1)
        self.uniforms[:, slots] = uniforms = self._upload(torch.from_numpy(drawn))
        tokens, log_probs = self._sample(hidden, uniforms[0])
        self.tokens[0, slots], self.log_probs[0, slots] = tokens, log_probs
        self.finished[slots] = self._ends(tokens, self.newest[slots])

    def advance(self, steps: int) -> None:
        """Nothing in here waits for the device."""
        for _ in range(steps):
            # One ordinary step comes first, so that every kernel is compiled before the capture.
            if self.warm and self.replay is None and self.recordable:
                self.replay = recorder(self.device).record(self._step)
            (self.replay or self._step)()
            self.warm = True

    def progress(self) -> list[tuple[bool, int]]:
        """Whether each slot has finished, and how many tokens it has. This waits for the device."""
        return list(zip(self.finished.tolist(), (self.newest + 1).tolist()))

    def empty(self, slots: list[int]) -> list[tuple[list[int], list[float], np.ndarray | None]]:
        """Take the tokens, log-probabilities and picks out of finished slots, which can then be filled again."""
        index = self._longs(slots)
        lengths = (self.newest[index] + 1).tolist()
        tokens, log_probs = (values[: max(lengths), index].t().tolist() for values in (self.tokens, self.log_probs))
        # An idle slot then attends to a single token.
        self.newest.index_fill_(0, index, 0)
        self.layout.prompt_lengths.index_fill_(0, index, 0)
        picks = map(self._picks_of, slots, lengths)
        return [(ids[:end], values[:end], own) for ids, values, own, end in zip(tokens, log_probs, picks, lengths)]

    def _picks_of(self, slot: int, length: int) -> np.ndarray | None:
        if self.picks is None:
            return None
        # The last token was never fed back.
        self.picks[length - 1, slot] = UNROUTED
        return self.picks[:length, slot].to("cpu", copy=True).numpy()

    def _prefill(self, arrivals: list[Arrival], prefill_tokens: int) -> Tensor:
        """Fill the prompts' cache and their slots' recurrent states, and return each prompt's last hidden state."""
        prompts = [dataclasses.replace(arrival.prompt, pooled=True, values={}) for arrival in arrivals]
        last_hidden = self.model.head_weight.new_empty(len(prompts), self.model.architecture.text.hidden)
        collate = Collator(self.model.architecture.vision)
        for pack in first_fit([len(prompt) for prompt in prompts], prefill_tokens):
            places = np.concatenate([arrivals[n].start + np.arange(len(prompts[n])) for n in pack])
            heirs = zip(*((slot, segment) for segment, n in enumerate(pack) for slot in arrivals[n].slots))
            prefill = Decoding(self.caches, self._upload(torch.from_numpy(places)), Heirs(*map(self._longs, heirs)))
            batch = collate([prompts[n] for n in pack], [(arrivals[n].row, 0) for n in pack])
            batch = self._upload(batch)
            last_hidden[self._longs(pack)] = self.model(batch, lambda hidden, _: hidden, prefill)[batch.targets.index]
        return last_hidden

    def _step(self) -> None:
        newest = self.newest[None]  # a view, which follows the update below
        ids, positions = self.tokens.gather(0, newest)[0], self.first_positions + self.newest
        picks = None if self.picks is None else torch.zeros_like(self.picks[0])
        hidden = self.model.decode(ids, positions, Decoding(self.caches, self.layout, picks=picks))
        if self.picks is not None and picks is not None:
            self.picks.scatter_(0, newest[..., None, None].expand(1, *picks.shape), picks[None])
        self.newest.add_((~self.finished).long())
        tokens, log_probs = self._sample(hidden, self.uniforms.gather(0, newest)[0])
        for kept, new in ((self.tokens, tokens), (self.log_probs, log_probs)):
            kept.scatter_(0, newest, torch.where(self.finished, kept.gather(0, newest), new))
        self.finished.logical_or_(self._ends(tokens, self.newest))

    def _sample(self, hidden: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        return sample(hidden @ self.model.head_weight.t(), uniform, self.sampling, self.banned_ids)

    def _ends(self, tokens: Tensor, newest: Tensor) -> Tensor:
        return (tokens[:, None] == self.stop_ids).any(dim=1) | (newest == self.sampling.max_new_tokens - 1)

    def _longs(self, values: Sequence[int]) -> Tensor:
        return self._upload(torch.tensor(values, dtype=torch.long))

    def _upload(self, data: Uploaded) -> Uploaded:
        """A copy from pageable memory would wait for the device."""
        if self.device.type == "cuda":
            data = data.pin_memory()
        return data.to(self.device, non_blocking=True) if isinstance(data, Tensor) else data.to(self.device)
