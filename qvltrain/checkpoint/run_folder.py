"""A run's output folder: whose it is, and where the run goes on from."""

import contextlib
import fcntl
import json
import logging
import os
import time
import uuid
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import qvltrain
from qvltrain.checkpoint.files import discard, protect_model, sweep, try_lock, write_atomically, writing
from qvltrain.checkpoint.identity import difference, model_difference
from qvltrain.checkpoint.store import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    newest_whole,
    open_verified,
    read_manifest,
    saved_steps,
)
from qvltrain.config import Config, to_yaml
from qvltrain.config.json_files import read_json
from qvltrain.errors import UserError
from qvltrain.parallel.mesh import Mesh

log = logging.getLogger(__name__)

PACKAGES = ("torch", "lightning", "transformers", "triton", "liger-kernel", "deepspeed", "flash-attn", "vllm")
RESULTS = ("metrics.jsonl", "checkpoints", "final")
TRACKER_IDS = "trackers.json"
# NFS may take this long to show one node what another has written.
SECONDS_TO_BECOME_VISIBLE = 60.0


class RunFolder:
    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        self.config, self.identity = config, identity
        self.path = Path(config.output_dir).expanduser()
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self.earlier_final = self.path / "final.earlier"
        self.finished: dict[str, Any] | None = None  # How the run last ended, unless it has trained on since.
        self._lock: IO[str] | None = None
        # The same command runs again after a requeue, and must then go on from its own checkpoints.
        counts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
        self._restarted = any(count != "0" for count in counts)

    def check(self) -> None:
        """Refuse a folder that holds the results of another run. Reads only."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output_dir: {self.path} is a file")
        protect_sources(self.config, [self.final, self.earlier_final, self.checkpoints, *self.path.glob(".final*")])
        owner, results = self._owner(), self.results()
        if owner is None:
            if foreign := results + ["config.yaml"] * (self.path / "config.yaml").exists():
                raise UserError(f"output_dir: {self.path} holds {foreign[0]} of an unknown run; choose another")
        elif results:
            if change := difference(owner, self.identity):
                raise UserError(
                    f"output_dir: {self.path} holds a different run: {change}. Undo that, or choose another"
                )
            if self.config.resume == "never" and not self._restarted:
                raise UserError(f"output_dir: {self.path} holds a run already; set resume=auto, or choose another")
            self.finished = owner.get("finished")

    def results(self) -> list[str]:
        paths = (self.path / name for name in RESULTS)
        return [path.name for path in paths if path.is_file() or (path.is_dir() and any(path.iterdir()))]

    def _owner(self) -> dict[str, Any] | None:
        """The identity of the run here. Its checkpoints know it too, should they have been copied alone."""
        with contextlib.suppress(UserError):
            recorded = read_json(self.path / "run.json")
            if recorded.keys() >= {"settings", "model", "data"}:
                return recorded
        for folder in reversed(saved_steps(self.checkpoints).values()):
            with contextlib.suppress(DamagedCheckpoint):
                return read_manifest(folder)["identity"]
        return None

    def claim(self) -> None:
        """Rank 0 takes the folder for this run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = open(self.path / ".lock", "a")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.path}: {error.strerror}") from None
        # This kind of lock ends with its process, whatever workers that has forked.
        if not try_lock(self._lock, fcntl.lockf):
            raise UserError(f"output_dir: another run is writing to {self.path}")
        self.check()
        sweep(self.checkpoints, "step-*")
        sweep(self.path, "final*")
        if not self.results():
            # They may be of another run, which ended before its first step.
            for name in ("skipped.jsonl", TRACKER_IDS):
                (self.path / name).unlink(missing_ok=True)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def describe(self) -> None:
        self._record(self.finished)
        write_atomically(self.path / "config.yaml", to_yaml(self.config, _versions()))

    def reopen(self) -> None:
        """A finished run trains on, so its export is no longer final. It stays at hand until there is a new one."""
        if self.final.exists():
            with writing(self.earlier_final):
                discard(self.earlier_final)
                self.final.rename(self.earlier_final)
        self._record(None)

    def finish(self, ending: dict[str, Any]) -> None:
        self._record(ending)
        if self.final.exists():
            discard(self.earlier_final)

    def _record(self, finished: dict[str, Any] | None) -> None:
        self.finished = finished
        write_atomically(self.path / "run.json", json.dumps(self.identity | {"finished": finished}, indent=1))

    def checkpoint_to_load(self, mesh: Mesh, training: bool) -> Checkpoint | None:
        """As `resume` says. For validation it need only fit the model. Every rank must call this."""
        self._require_same_run(mesh)
        if training and self.config.checkpoint.enabled and mesh.size > 1:
            self._require_shared(mesh)
        resume, checkpoint = self.config.resume, None
        damaged: dict[Path, str] = {}
        if resume == "auto" or (training and self._restarted):
            checkpoint, damaged = newest_whole(self.checkpoints, mesh)
        if checkpoint is None and resume not in ("auto", "never"):
            checkpoint = self._named_checkpoint(mesh)
        if checkpoint is not None:
            compare = difference if training else model_difference
            if change := compare(checkpoint.manifest["identity"], self.identity):
                raise UserError(f"resume: {checkpoint.folder} belongs to a different run: {change}")
        if training:
            mesh.on_first(lambda: self._make_way(checkpoint, damaged))
        elif checkpoint is None and damaged:
            raise UserError(f"resume: {next(iter(damaged.values()))}, and no older one is whole")
        elif checkpoint is None and resume == "auto" and (self.path / "metrics.jsonl").exists() and mesh.rank == 0:
            log.warning("The run in %s has no checkpoint, so these are the figures of the untrained model", self.path)
        return checkpoint

    def _named_checkpoint(self, mesh: Mesh) -> Checkpoint:
        folder = Path(self.config.resume).expanduser()
        # A checkpoint's own folder may bear that name.
        if self.config.resume == "best" and not mesh.on_first((folder / MANIFEST).exists):
            folder = mesh.on_first(self._best_folder)
        if not mesh.on_first(folder.is_dir):
            raise UserError(f"resume: expected auto, never or best, or a checkpoint folder, got {folder}")
        for root in (folder / "checkpoints", folder):
            if steps := mesh.on_first(lambda root=root: saved_steps(root)):  # type: ignore[misc]
                raise UserError(f"resume: name one checkpoint, such as {steps[max(steps)]}")
        for key, file in (("model.adapter", "adapter_config.json"), ("model.path", "config.json")):
            if mesh.on_first((folder / file).exists):
                raise UserError(
                    f"resume: {folder} is an export, not a checkpoint. Set {key}={folder} and resume=never to use its "
                    "weights (to train them, with another output_dir), or resume=auto to go on with the run"
                )
        try:
            return open_verified(folder, mesh)
        except DamagedCheckpoint as error:
            raise UserError(f"resume: {error}") from None

    def _best_folder(self) -> Path:
        if not (record := self.checkpoints / "best.json").exists():
            raise UserError(f"resume: {self.path} has no best checkpoint; a run keeps one if checkpoint.monitor is set")
        if not (folder := self.checkpoints / f"step-{read_json(record).get('step')}").is_dir():
            raise UserError(f"resume: the best checkpoint, {folder}, is gone")
        return folder

    def _make_way(self, checkpoint: Checkpoint | None, damaged: dict[Path, str]) -> None:
        """Refuse to train over results that a whole checkpoint or a finished run stands for; set damaged ones aside."""
        if checkpoint is None and (self.finished or self.final.exists()):
            why = f": {next(iter(damaged.values()))}" if damaged else ""
            raise UserError(
                f"output_dir: {self.path} holds a finished run and no checkpoint to go on from{why}. Choose another"
            )
        start = -1 if checkpoint is None else checkpoint.step
        if later := [
            step for step, path in saved_steps(self.checkpoints).items() if step > start and path not in damaged
        ]:
            raise UserError(
                f"resume: {self.path} has gone on to step {later[-1]}; set resume=auto, or another output_dir"
            )
        for folder, problem in damaged.items():
            if checkpoint is None:
                log.warning("%s, and no older one is whole; starting from the beginning", problem)
            # Left in place it would count as one of those to keep.
            aside = folder.with_name(f"damaged-{folder.name}")
            with writing(aside):
                discard(aside)
                folder.rename(aside)
            log.warning("Moved %s to %s", folder, aside)

    def _require_same_run(self, mesh: Mesh) -> None:
        """Each node reads its own copy of the config, the data and the model."""
        changes = mesh.gather(difference(mesh.on_first(lambda: self.identity), self.identity))
        for rank, change in enumerate(changes):
            if change:
                raise UserError(f"rank {rank} reads other files than rank 0. Against those, {change}")

    def _require_shared(self, mesh: Mesh) -> None:
        """Found out at the first save, a node with a disk of its own would cost every step until then."""

        def leave_mark() -> str:
            mark = self.path / f".mark-{uuid.uuid4().hex}"
            with writing(mark):
                mark.touch()
            return mark.name

        mark = self.path / mesh.on_first(leave_mark)
        deadline = time.monotonic() + SECONDS_TO_BECOME_VISIBLE
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = mesh.gather(mark.exists())
        mesh.on_first(mark.unlink)
        if not all(seen):
            raise UserError(
                f"output_dir: rank {seen.index(False)} does not see what rank 0 writes to {self.path}; "
                "checkpoints need a file system that all nodes share"
            )


def protect_sources(config: Config, doomed: list[Path]) -> None:
    """Refuse a run whose model, adapter or teacher lies in a folder that it will replace or delete."""
    models = {"model.path": config.model.path, "model.adapter": config.model.adapter}
    if (teacher := config.needs.teacher) is not None:
        models |= {teacher.key: teacher.path, f"{teacher.key}_adapter": teacher.adapter}
    for key, model in models.items():
        if model:
            protect_model(key, model, doomed)


def _versions() -> dict[str, str]:
    versions = {"qvltrain": qvltrain.__version__}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
