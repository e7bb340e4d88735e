"""A loaded, placed model with its mesh and its memory policy. It needs no Trainer."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch

from qvltrain.config import Config
from qvltrain.data.batches.index import Index
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.inputs import MicroBatch, PassSize
from qvltrain.models.network import Head, part_of
from qvltrain.models.picture_cache import PictureCache
from qvltrain.models.source import ReadWeight
from qvltrain.parallel.layout import engine_for, idle_keep
from qvltrain.parallel.mesh import Mesh
from qvltrain.parallel.sizing import Layout, run_footprint
from qvltrain.runtime.advice import Advisor
from qvltrain.runtime.graph_policy import graphs_for, reserve_for_graphs
from qvltrain.runtime.job import Job
from qvltrain.runtime.kernels import choose_kernels
from qvltrain.runtime.memory import GIB, PASS_TOKENS, RecomputeChooser, card_bytes, peak_gib
from qvltrain.runtime.timing import Cluster


@dataclass(frozen=True)
class Placement:
    """Where a model lives, and how large its passes are. The defaults are those of one process."""

    device: torch.device
    dtype: torch.dtype
    mesh: Mesh = field(default_factory=Mesh)
    layout: Layout = Layout("ddp", 1, 1)
    micro_tokens: int = PASS_TOKENS[0]
    largest_pass: PassSize = PassSize(0, 0)  # that is foreseen

    @classmethod
    def choose(
        cls, config: Config, blueprint: Blueprint, mesh: Mesh, device: torch.device, dtype: torch.dtype, per_node: int,
        index: Index, training: bool, done: int = 0,
    ) -> "Placement":  # fmt: skip
        """As the config asks and the devices' memory allows, for the rows of `index`. Every rank must call this.

        It refuses a job whose steps after the first `done` cannot fit.
        """
        cluster = Cluster(mesh.size, per_node, min(mesh.gather(card_bytes(device, per_node))), device.type != "cuda")
        # From the first step on, whatever is done, so that a resumed run chooses as it did before.
        advisor = Advisor(config, blueprint, Job.of(config, index, training), cluster, dtype.itemsize)
        result = advisor.forecast()
        if not result.fits and not cluster.on_cpus:
            advisor.refuse_if_hopeless(index, done)
        layout = result.layout
        sequence = f", sequence parallel over {mesh.sequence_size}" * (mesh.sequence_size > 1)
        mesh.announce("Parallel: %s%s%s", layout, sequence, f" (auto: {result.reason})" * bool(result.reason))
        if training and (warning := idle_keep(config.parallel.keep, layout)):
            mesh.announce("%s", warning, level=logging.WARNING)
        if config.batch.micro_tokens == "auto":
            mesh.announce("Passes: up to %s tokens (auto)", f"{result.micro_tokens:,}")
        return cls(device, dtype, mesh, layout, result.micro_tokens, result.largest_pass)


class Runtime:
    """Every rank must make the same calls."""

    def __init__(
        self,
        config: Config,
        blueprint: Blueprint,
        placement: Placement,
        read: ReadWeight | None = None,
        training: bool = False,
    ) -> None:
        """`read` gives the weights, by default those before training."""
        self.config, self.blueprint, self.placement = config, blueprint, placement
        self.mesh, self.device, self.dtype = placement.mesh, placement.device, placement.dtype
        self.engine = engine_for(placement.layout, config, blueprint, self.mesh, self.device, self.dtype)
        self.engine.setup(blueprint, read or blueprint.read, config.optim if training else None)
        self.model = self.engine.model
        self.kernels = choose_kernels(self.engine, blueprint.config)
        self.recompute: RecomputeChooser | None = None
        self.graphs = graphs_for(config, self.engine) if training else None

    def reference(self) -> "Runtime":
        """A second model, placed like this one, with the weights before training."""
        return Runtime(self.config, self.blueprint, self.placement)

    def new_picture_cache(self) -> PictureCache | None:
        """Only where a picture has the same features in every pass, a reference's included."""
        vision = self.blueprint.architecture.vision
        if vision is None or any(part_of(name) != "language" for name in self.blueprint.changed):
            return None
        return PictureCache(vision.merge**2, always_encode=self.engine.sharded)

    def budget_memory(self) -> None:
        """From now on, recompute as each pass demands. Call it once all lasting memory is allocated."""
        footprint = run_footprint(self.config, self.blueprint, self.dtype.itemsize, self.placement.layout.expert)
        setting = self.blueprint.config.recompute
        self.recompute = RecomputeChooser(setting, footprint, self.engine, self.placement.largest_pass)
        if self.graphs is not None:
            required = self.config.model.cuda_graphs is True
            self.graphs.limit = reserve_for_graphs(self.recompute, self.placement.largest_pass, required)

    def forward(self, batch: MicroBatch, head: Head) -> Any:
        """`batch` must be on the device."""
        if self.recompute is not None:
            self.recompute.admit(batch.size)
        if self.graphs is not None and self.graphs.takes(batch):
            return self.graphs.forward(batch, head)
        return self.engine.forward(batch, head)

    def peak_gib(self) -> float:
        """Since the last call."""
        return peak_gib(self.device) + (0 if self.graphs is None else self.graphs.kept_bytes / GIB)

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` takes milliseconds, as it also notes the call stack for devices that are not in use."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
