"""A run's output folder: whose it is, and where the run goes on from."""

import functools
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import qvltrain
from qvltrain.checkpoint.store import Checkpoint, newest_whole, saved_steps, write_atomically
from qvltrain.config import Config, to_dict, to_yaml
from qvltrain.config.fields import walk
from qvltrain.config.load import TASKS
from qvltrain.data.index import Index
from qvltrain.errors import UserError
from qvltrain.model.architecture import read_json
from qvltrain.model.source import Source
from qvltrain.parallel.mesh import Mesh

PACKAGES = ("torch", "lightning", "transformers", "triton", "liger-kernel", "deepspeed", "flash-attn", "vllm")
PRODUCTS = ("metrics.jsonl", "checkpoints", "final")


def identity(config: Config, source: Source, train: Index) -> dict[str, Any]:
    """What makes a run this run: the settings that shape its result, its starting weights and its rows."""
    values = json.loads(json.dumps(to_dict(config)))
    keys = dict(walk(Config))
    free = [key for key, field in keys.items() if field.metadata.get("free")]
    free += [task for task in TASKS if task != config.task]
    settings = {
        key: functools.reduce(lambda section, name: section and section[name], key.split("."), values)
        for key in keys
        if not any(other.startswith(f"{key}.") for other in keys)
        and not any(f"{key}.".startswith(f"{f}.") for f in free)
    }
    return {"settings": settings, "model": source.fingerprint, "data": train.fingerprints()}


def difference(old: dict[str, Any], new: dict[str, Any], only: tuple[str, ...] = ("",)) -> str | None:
    """The first change between two identities, among the settings whose keys start as in `only`."""
    for key, value in old["settings"].items():
        if key.startswith(only) and new["settings"].get(key, value) != value:
            return f"{key} was {json.dumps(value)} and is now {json.dumps(new['settings'][key])}"
    if old["model"] != new["model"]:
        return "model.path holds other weights"
    if only != ("",):
        return None
    if len(old["data"]) != len(new["data"]):
        return f"data.train had {len(old['data'])} files and now has {len(new['data'])}"
    for before, now in zip(old["data"], new["data"]):
        if before["rows"] != now["rows"]:
            return f"data.train changed: {now['file']} gives {now['rows']} rows, where it gave {before['rows']}"
        if before["digest"] != now["digest"]:
            return f"data.train changed: {now['file']} differs in its text, its order or the size of a picture"
    return None


class RunFolder:
    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        self.config, self.identity = config, identity
        self.path = Path(config.output_dir).expanduser()
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self.lock: FileLock | None = None

    def check(self) -> None:
        """Refuse a folder that holds the results of another run. Reads only."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"output_dir: {self.path} is a file")
        ours = (self.path / "run.json").exists()
        products = [name for name in PRODUCTS + ("config.yaml",) * (not ours) if (self.path / name).exists()]
        if not products:
            return
        if not ours:
            raise UserError(
                f"output_dir: {self.path} holds a {products[0]} that qvltrain did not write; choose another"
            )
        if change := difference(read_json(self.path / "run.json"), self.identity):
            raise UserError(f"output_dir: {self.path} holds a different run: {change}. Undo that, or choose another")
        if self.config.resume == "never":
            raise UserError(f"output_dir: {self.path} holds a run already; set resume=auto, or choose another")

    def claim(self) -> None:
        """Rank 0 takes the folder for this run."""
        self.check()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = FileLock(self.path / ".lock", timeout=0, thread_local=False)
            self.lock.acquire()
        except Timeout:
            raise UserError(f"output_dir: another run is writing to {self.path}") from None
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.path}: {error.strerror}") from None

    def describe(self) -> None:
        write_atomically(self.path / "run.json", json.dumps(self.identity, indent=1))
        write_atomically(self.path / "config.yaml", to_yaml(self.config, _versions()))

    def release(self) -> None:
        if self.lock is not None:
            self.lock.release()
            self.lock = None

    def checkpoint_to_load(self, mesh: Mesh, training: bool) -> Checkpoint | None:
        """As `resume` says. For validation it need only fit the model."""
        resume = self.config.resume
        if resume in ("auto", "never"):
            checkpoint = newest_whole(self.checkpoints, mesh) if resume == "auto" else None
        else:
            if not Path(resume).expanduser().is_dir():
                raise UserError(f"resume: expected auto, never or a checkpoint folder, got {resume}")
            checkpoint = Checkpoint(Path(resume).expanduser())
            checkpoint.verify(mesh)
            if training and (later := [step for step in saved_steps(self.checkpoints) if step > checkpoint.step]):
                raise UserError(
                    f"resume: {self.path} has gone on to step {later[-1]}; set resume=auto, or another output_dir"
                )
        if checkpoint is None:
            return None
        if change := difference(checkpoint.manifest["identity"], self.identity, ("",) if training else ("model.",)):
            raise UserError(f"resume: {checkpoint.folder} belongs to a different run: {change}")
        return checkpoint


def _versions() -> dict[str, str]:
    versions = {"qvltrain": qvltrain.__version__}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
