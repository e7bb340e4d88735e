"""The convolution and the gated delta rule in plain PyTorch and in float32, for any device and shape.

Rows are cut into chunks, within which the recurrence is a triangular system (Yang et al., arXiv 2412.06464). A slab of
consecutive chunks is worked on at a time, and again in backward, so that the temporaries do not grow with the tokens.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.attention import Segments

CHUNK = 64
# A slab's chunks times the value heads.
SLAB_HEAD_CHUNKS = 1024
UNIT_LENGTH_EPS = 1e-6


class DeltaInputs(NamedTuple):
    """Of a token stream, before the convolution. Consecutive value heads share a key head."""

    query: Tensor  # [tokens, key heads, key width]
    key: Tensor
    value: Tensor  # [tokens, value heads, value width]
    log_decay: Tensor  # [tokens, value heads]
    beta: Tensor

    def channels(self) -> Tensor:
        """[tokens, channels]: what the convolution reads."""
        return torch.cat([part.flatten(1) for part in (self.query, self.key, self.value)], dim=1)

    def part(self, tokens: slice | Tensor) -> "DeltaInputs":
        return DeltaInputs(*(tensor[tokens] for tensor in self))


def delta_rule(inputs: DeltaInputs, filters: Tensor, segments: Segments) -> Tensor:
    """The output, shaped like the values. `filters` are the depthwise convolution's, [channels, 1, taps]."""
    return _DeltaRule.apply(_slabs_of(inputs, filters, segments), filters, *inputs)


def prefill(inputs: DeltaInputs, filters: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """The output, and each row's last state."""
    output, states = inputs.value.new_empty(inputs.value.shape), dict[int, Tensor]()
    for ends in _forward(_slabs_of(inputs, filters, segments), inputs, filters, output):
        states |= ends
    return output, torch.stack([states[row] for row in range(len(segments.lengths))])


def step(inputs: DeltaInputs, filters: Tensor, states: Tensor, history: Tensor) -> Tensor:
    window = torch.cat([history, inputs.channels()[:, None]], dim=1)
    history.copy_(window[:, 1:])
    query, key, value = _convolve(window.to(states.dtype), filters, inputs)
    query, key = (part.expand(-1, -1, value.shape[2], -1, -1).flatten(0, 2) for part in (query, key))
    log_decay, beta = (part.to(states.dtype).reshape(-1, 1, 1) for part in (inputs.log_decay, inputs.beta))
    state = states.view(-1, *states.shape[2:]).mul_(log_decay.exp())
    state.baddbmm_(key.mT, beta * (value.flatten(0, 2) - key @ state))
    return (query @ state).view(inputs.value.shape).to(inputs.value.dtype)


def slab_bytes(key_width: int, value_width: int, backward: bool) -> int:
    """About the peak of a full slab's temporaries."""
    by_token, by_chunk = CHUNK * max(key_width, value_width), key_width * value_width
    return 4 * SLAB_HEAD_CHUNKS * (23 * by_token + 5 * by_chunk if backward else 8 * by_token + 4 * by_chunk)


class _Slab(NamedTuple):
    """Its chunks are ordered by step: the first of each of its rows, then the second, and so on."""

    reads: slice  # of the stream: its tokens, and the convolution's history before them
    writes: slice
    rows: list[int]  # those with the most chunks here first, so that each step's rows are the first few
    step_sizes: list[int]
    continued: int | None  # the row that began in the slab before
    windows: Tensor  # [chunks, history + CHUNK], among the tokens read; one past them stands for zeros
    places: Tensor  # of each token written, among the chunks' tokens


def _slabs_of(inputs: DeltaInputs, filters: Tensor, segments: Segments) -> list[_Slab]:
    chunks = max(1, SLAB_HEAD_CHUNKS // inputs.value.shape[1])
    return _slabs(tuple(segments.lengths), chunks, filters.shape[2] - 1, filters.device)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _slabs(lengths: tuple[int, ...], chunks_each: int, history: int, device: torch.device) -> list[_Slab]:
    """Every layer of a pass asks for the same ones."""
    bounds = np.cumsum([0, *lengths])
    chunks = [(row, start) for row in range(len(lengths)) for start in range(bounds[row], bounds[row + 1], CHUNK)]
    slabs = []
    for first in range(0, len(chunks), chunks_each):
        own = chunks[first : first + chunks_each]
        (first_row, start), (last_row, last_start) = own[0], own[-1]
        stop, earliest = int(min(last_start + CHUNK, bounds[last_row + 1])), max(0, start - history)
        by_row = sorted((list(run) for _, run in itertools.groupby(own, lambda chunk: chunk[0])), key=len, reverse=True)
        steps = [list(filter(None, step)) for step in itertools.zip_longest(*by_row)]
        rows, starts = np.array(list(itertools.chain(*steps))).T[:, :, None]
        tokens = starts + np.arange(-history, CHUNK)
        windows = np.where((bounds[rows] <= tokens) & (tokens < bounds[rows + 1]), tokens, stop) - earliest
        places = np.argsort(windows[:, history:], axis=None, kind="stable")[: stop - start]
        slabs.append(
            _Slab(
                slice(earliest, stop),
                slice(start, stop),
                [row for row, _ in steps[0]],
                [len(step) for step in steps],
                first_row if start > bounds[first_row] else None,
                *(torch.from_numpy(table).to(device, non_blocking=True) for table in (windows, places)),
            )
        )
    return slabs


def _convolve(windows: Tensor, filters: Tensor, like: DeltaInputs) -> tuple[Tensor, Tensor, Tensor]:
    """From [n, history + tokens, channels] to q, k and v, each [n, key heads, its value heads or 1, tokens, width]."""
    mixed = F.silu(F.conv1d(windows.mT, filters.to(windows.dtype), groups=len(filters)))
    heads, width = like.key.shape[1:]
    query, key, value = mixed.tensor_split([heads * width, 2 * heads * width], dim=1)
    query, key = (part.unflatten(1, (heads, 1, width)).mT for part in (query, key))
    query, key = (part * torch.rsqrt(part.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS) for part in (query, key))
    return query * width**-0.5, key, value.unflatten(1, (heads, -1, like.value.shape[2])).mT


def _run(slab: _Slab, inputs: DeltaInputs, filters: Tensor, carried: Tensor | None) -> tuple[Tensor, dict[int, Tensor]]:
    """From the tokens that a slab reads and the state of the row that it continues: its output and rows' states."""
    wide = torch.promote_types(inputs.value.dtype, torch.float32)

    def chunked(x: Tensor, places: Tensor) -> Tensor:
        return F.pad(x.to(wide), (0, 0, 0, 1)).index_select(0, places.flatten()).unflatten(0, places.shape)

    query, key, value = _convolve(chunked(inputs.channels(), slab.windows), filters, inputs)
    # Padding neither decays nor writes, so it leaves the state as it is.
    log_decay, beta = (
        chunked(part, slab.windows[:, -CHUNK:]).mT.unflatten(1, value.shape[1:3])
        for part in (inputs.log_decay, inputs.beta)
    )
    # From token j to token i, at [i, j]. Differences of one running sum would lose digits where the decay is strong.
    decay = log_decay[..., None].expand(*log_decay.shape, CHUNK).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_decay.cumsum(-1).exp()[..., None], decay[..., -1, :, None]

    # A chunk that starts from the state S writes `written - erased @ S` under its keys.
    system = (key @ key.mT) * decay * beta[..., None]
    solved = torch.linalg.solve_triangular(system, beta.diag_embed(), upper=False, unitriangular=True)
    written, erased = solved @ value, solved @ (key * from_start)
    faded_keys = (key * to_end).mT
    kept = from_start[..., -1, :].expand(*beta.shape[:3], key.shape[-1]).diag_embed() - faded_keys @ erased
    starts, ends = _scan(slab, kept.flatten(1, 2), (faded_keys @ written).flatten(1, 2), carried)

    starts = starts.unflatten(1, value.shape[1:3])
    output = (query * from_start) @ starts + ((query @ key.mT) * decay) @ (written - erased @ starts)
    by_token = output.flatten(1, 2).transpose(1, 2).flatten(0, 1)
    return by_token.index_select(0, slab.places).to(inputs.value.dtype), ends


def _scan(slab: _Slab, kept: Tensor, added: Tensor, carried: Tensor | None) -> tuple[Tensor, dict[int, Tensor]]:
    """S ← kept @ S + added, the only sequential part. Gives the state before each chunk, and after each row."""
    zero, heads = added.new_zeros(added.shape[1:]), added.shape[1]
    state = torch.cat([carried if carried is not None and row == slab.continued else zero for row in slab.rows])
    sizes, starts, ends = [heads * size for size in slab.step_sizes], [], []
    for step_kept, step_added in zip(kept.flatten(0, 1).split(sizes), added.flatten(0, 1).split(sizes)):
        if len(step_kept) < len(state):
            state, finished = state.tensor_split([len(step_kept)])
            ends.append(finished)
        starts.append(state)
        state = torch.baddbmm(step_added, step_kept, state)
    return torch.cat(starts).view(added.shape), dict(zip(slab.rows, torch.cat([state, *ends[::-1]]).split(heads)))


def _forward(slabs: Sequence[_Slab], inputs: DeltaInputs, filters: Tensor, output: Tensor) -> Iterator[dict]:
    """Fills `output`, and yields each slab's states."""
    ends: dict[Any, Tensor] = {}
    for slab in slabs:
        output[slab.writes], ends = _run(slab, inputs.part(slab.reads), filters, ends.get(slab.continued))
        yield ends


class _DeltaRule(torch.autograd.Function):
    """Keeps its inputs, and one state for each slab that continues a row."""

    @staticmethod
    def forward(ctx: Any, slabs: list[_Slab], filters: Tensor, *tensors: Tensor) -> Tensor:
        inputs, carried = DeltaInputs(*tensors), [None]
        output = inputs.value.new_empty(inputs.value.shape)
        for ends, following in zip(_forward(slabs, inputs, filters, output), [*slabs[1:], None]):
            if following is not None:
                carried.append(None if following.continued is None else ends[following.continued].clone())
        ctx.slabs = slabs
        ctx.save_for_backward(filters, *inputs, *carried)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        filters, *saved = ctx.saved_tensors
        inputs, carried = DeltaInputs(*saved[: len(DeltaInputs._fields)]), saved[len(DeltaInputs._fields) :]
        wide_filters = filters.detach().to(torch.promote_types(filters.dtype, torch.float32))
        wide_filters.requires_grad_(ctx.needs_input_grad[1])
        grads = DeltaInputs(*(tensor.new_zeros(tensor.shape) for tensor in inputs))
        state_grads: dict[int, Tensor] = {}  # of the row that the slab after this one continues
        for slab, state in zip(ctx.slabs[::-1], carried[::-1]):
            own = DeltaInputs(*(tensor.detach().requires_grad_() for tensor in inputs.part(slab.reads)))
            state = None if state is None else state.detach().requires_grad_()
            with torch.enable_grad():
                output, ends = _run(slab, own, wide_filters, state)
            results = [output, *(ends[row] for row in state_grads)]
            torch.autograd.backward(results, [grad[slab.writes], *state_grads.values()])
            state_grads = {} if state is None else {slab.continued: state.grad}
            for total, tensor in zip(grads.part(slab.reads), own):
                assert tensor.grad is not None
                total.add_(tensor.grad)
            del output, ends, results
        return None, None if wide_filters.grad is None else wide_filters.grad.to(filters.dtype), *grads
