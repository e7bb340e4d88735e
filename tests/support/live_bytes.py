"""The peak of live tensor memory in one pass of the fused GPU path, on the meta device. No kernel runs."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from qvltrain.models.inputs import MicroBatch, PassSize, Pictures, Sharing, Targets
from qvltrain.models.layers import host_stash
from qvltrain.models.network import TargetHead
from qvltrain_kernels import accumulate, adamw, cross_entropy, delta_rule, gates, pointwise, rope, swiglu
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.branches import Branches


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.known, self.sizes, self.now, self.peak = weakref.WeakSet(), {}, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.known.update(value.untyped_storage() for value in tree_leaves((args, kwargs)) if torch.is_tensor(value))
        if operator is torch.ops.aten.copy_.default:
            return args[0]
        result = operator(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if torch.is_tensor(value) and value.is_meta and (storage := value.untyped_storage()) not in self.known:
                self.known.add(storage)
                self.note(storage)
        return result

    def note(self, storage):
        """Count it at its present size, for as long as it lives."""
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _forget(self, key):
        self.now -= self.sizes.pop(key)


class FlashAttention(torch.autograd.Function):
    """Allocates what FlashAttention-2 does."""

    @staticmethod
    def forward(ctx, query, key, value, segments, causal):
        output = query.new_empty(query.shape)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:2], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx, grad):
        query, key, value, *_ = ctx.saved_tensors
        grads = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
        workspace = [query.new_empty(query.shape, dtype=torch.float32)]
        workspace += [query.new_empty(query.shape) for _ in range(2 * (query.shape != key.shape))]
        return *grads, None, None


def pretend_gpu(monkeypatch):
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    for module in (accumulate, adamw, cross_entropy, delta_rule, gates, rope, swiglu):
        monkeypatch.setattr(module, "triton_runs_on", lambda _: True)
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_BYTES", cross_entropy.GPU_CHUNK_BYTES)
    for module in ("cross_entropy", "linear"):
        monkeypatch.setattr(f"qvltrain_kernels.{module}.add_matmul_", lambda *_, **__: None)
    for module in ("grouped", "groups"):
        monkeypatch.setattr(f"qvltrain_kernels.{module}.triton_runs_on", lambda _: True)
    monkeypatch.setattr(host_stash, "PAGE_BYTES", 2**28)
    monkeypatch.setattr("qvltrain_kernels.float8._matmul", lambda left, right, out, *_: out)
    monkeypatch.setattr("qvltrain_kernels.float8._hopper_kernel", lambda _: lambda *_: None)


def peak_bytes(blueprint, size, labels, plan=None):
    """Without a plan, of a pass without gradients."""
    model = blueprint.build().to(torch.bfloat16)
    model.ops, model.attention = pointwise.fused(), FlashAttention.apply
    for value in model.parameters():
        value.main_grad = torch.empty_like(value, dtype=torch.float32)
    for blocks, levels in ((model.language.layers, plan.language), (model.visual.blocks, plan.vision)) if plan else ():
        for block, level in zip(blocks, levels):
            block.recompute = level
    with LiveBytes() as live, torch.set_grad_enabled(plan is not None):
        batch = _batch(size, labels, blueprint.architecture.vision)
        targets = batch.targets
        head = TargetHead(
            batch, lambda x, weight: cross_entropy.weighted_loss(x, weight, targets.label, targets.weight)
        )
        loss = model(batch, head)[0]
        if plan is not None:
            loss.backward()
    return live.peak


def _batch(size: PassSize, labels, vision):
    def empty(*shape, dtype=torch.long):
        return torch.empty(shape, dtype=dtype, device="meta")

    tokens, patches, expanded = size
    pictures = None
    if patches:
        sample = {name: torch.from_numpy(values) for name, values in vision.geometry(1, 1).items()}
        geometry = {name: empty(patches, *values.shape[1:], dtype=values.dtype) for name, values in sample.items()}
        pixels, features = empty(patches, 1, vision.patch, vision.patch, 3, dtype=torch.uint8), empty(patches // 4)
        pictures = Pictures(pixels, geometry, Segments([patches]), [(1, patches // 4)], [0], features, [], [], features)
    targets = Targets(empty(labels), empty(labels), empty(labels, dtype=torch.float32), None, None, {})
    tables = empty(expanded), empty(tokens), empty(expanded), empty(tokens)
    sharing = Sharing(Branches.of([tokens], [0]), *tables) if expanded else None
    segments = Segments([expanded or tokens])
    return MicroBatch(empty(tokens), empty(tokens, 3), segments, pictures, targets, [], tokens, size, sharing)
