"""The `qvltrain` command. Each subcommand imports what it needs, so `--help` and a bad config answer at once."""

import argparse
import contextlib
import errno
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence

import qvltrain
from qvltrain.config import Config, load_config
from qvltrain.config.load import load_inference_config
from qvltrain.data.collector import collector_paused
from qvltrain.errors import OutOfMemory, RunFault, UserError
from qvltrain.tasks.embedding.spec import MINED_NEGATIVES, MINING_MARGIN

Command = Callable[[argparse.Namespace], None]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse gathers only one run of positional arguments; overrides may stand anywhere.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    try:
        arguments.run(arguments)
    except (UserError, RunFault) as error:
        # Ranks agree on a user's error before raising it, so one per node says it.
        if isinstance(error, RunFault | OutOfMemory) or _is_first_on_node():
            print(f"qvltrain: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except OSError as error:
        # Any path that the user gives can be too long, and whichever code looks at it first finds out.
        if error.errno != errno.ENAMETOOLONG:
            raise
        print(f"qvltrain: {error.filename}: {error.strerror}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _is_first_on_node() -> bool:
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def _prints_results() -> bool:
    """srun gathers all nodes' output in one stream."""
    return _is_first_on_node() and os.environ.get("SLURM_NODEID", "0") == "0"


def _config(arguments: argparse.Namespace) -> Config:
    return load_config(arguments.config, arguments.overrides)


def _import_trainer(to_fit: Config | None = None) -> None:
    """Its libraries make a million lasting objects. The cycle collector would search them again and again."""
    if "torch" in sys.modules:
        return  # The process is a caller's, and so are its objects.
    with collector_paused():
        from qvltrain.runtime.warm_up import warming_up

        with warming_up(to_fit) if to_fit else contextlib.nullcontext():
            importlib.import_module("qvltrain.commands.fit")
        gc.freeze()


def _fit(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    _import_trainer(to_fit=config)
    qvltrain.fit(config)


def _validate(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    _import_trainer()
    metrics = qvltrain.validate(config)
    if _prints_results():
        print(json.dumps(metrics))


def _predict(arguments: argparse.Namespace) -> None:
    config = load_inference_config(arguments.config, arguments.overrides)
    _import_trainer()
    metrics = qvltrain.predict(config, input=arguments.input, output=arguments.output, html=arguments.html)
    if metrics and _prints_results():
        print(json.dumps(metrics))


def _mine(arguments: argparse.Namespace) -> None:
    config = load_inference_config(arguments.config, arguments.overrides)
    options = {name: getattr(arguments, name) for name in ("input", "output", "corpus", "negatives", "margin")}
    _import_trainer()
    qvltrain.mine(config, **options)


def _check(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from qvltrain.commands.check import run_check

    run_check(config, arguments.html)


def _plan(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from qvltrain.commands.plan.report import run_plan

    run_plan(config, arguments.gpus, arguments.gpu_memory_gib, arguments.json)


def _scale(arguments: argparse.Namespace) -> None:
    from qvltrain.commands.scale import run_scale

    run_scale(arguments.config, arguments.overrides, arguments.devices, arguments.steps, arguments.json)


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 1,2,8, got {text!r}") from None


def _export(arguments: argparse.Namespace) -> None:
    print(
        qvltrain.export(arguments.checkpoint, arguments.output, arguments.merge_lora, arguments.model, arguments.best)
    )


def _slurm(arguments: argparse.Namespace) -> None:
    from qvltrain.commands.slurm import run_slurm

    run_slurm(arguments.config, arguments.overrides, arguments.submit)


def _from_swift(arguments: argparse.Namespace) -> None:
    from qvltrain.commands.from_swift.convert import convert_script

    print(convert_script(arguments.script), end="")


def _check_rollout(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from qvltrain.commands.check.rollout import run_rollout_check

    run_rollout_check(config)


def _parser() -> argparse.ArgumentParser:
    description = (
        "Train Qwen3-VL, Qwen3.5, Qwen2.5-VL, and Qwen or Llama-shaped text models: "
        "SFT, GRPO, DPO, KTO, distillation, embedders and rerankers."
    )
    parser = argparse.ArgumentParser(prog="qvltrain", description=description)
    parser.add_argument("--version", action="version", version=qvltrain.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Command, summary: str, with_config: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        if with_config:
            command.add_argument("--config", required=True, help="a YAML file, or the name of a shipped config")
            command.add_argument("overrides", nargs="*", metavar="key=value", help="such as optim.lr=2e-5")
        return command

    add("fit", _fit, "train, or go on from the newest checkpoint")
    add("validate", _validate, "evaluate only, and print the metrics as JSON")
    predict = add("predict", _predict, "write the model's prediction for each row, and print the metrics as JSON")
    predict.add_argument("--input", required=True, metavar="FILE")
    predict.add_argument("--output", required=True, metavar="FILE", help="JSONL; an unfinished one is continued")
    predict.add_argument("--html", metavar="FILE", help="where to write a page of the worst rows")
    mine = add("mine", _mine, "add hard negatives to an embedder's or a reranker's rows")
    mine.add_argument("--input", required=True, metavar="PAIRS")
    mine.add_argument("--output", required=True, metavar="FILE")
    mine.add_argument("--corpus", metavar="FILE", help="where negatives come from; by default the rows' documents")
    mine.add_argument("--negatives", type=int, default=MINED_NEGATIVES, metavar="N", help="default: %(default)s")
    below = "how far a negative's cosine must lie below the positive's; default: %(default)s"
    mine.add_argument("--margin", type=float, default=MINING_MARGIN, metavar="M", help=below)
    check = add("check", _check, "read all data and report on it; train nothing")
    check.add_argument("--html", metavar="FILE", help="where to write the page of sample rows")
    plan = add("plan", _plan, "predict memory and step time, without a GPU or weights")
    plan.add_argument("--gpus", type=int, metavar="N", help="on all nodes together")
    plan.add_argument("--gpu-memory-gib", type=float, metavar="G")
    plan.add_argument("--json", action="store_true", help="print JSON in place of the report")
    scale = add("scale", _scale, "time the config on 1, 2, 4, ... of its devices, and print the efficiency")
    scale.add_argument("--devices", type=_numbers, metavar="N,N", help="the numbers to time, on all nodes together")
    scale.add_argument("--steps", type=int, default=20, metavar="N", help="of each run; default: %(default)s")
    scale.add_argument("--json", action="store_true", help="print JSON in place of the table")
    export = add("export", _export, "write a checkpoint as a Hugging Face folder or PEFT adapter", with_config=False)
    export.add_argument("checkpoint", metavar="SOURCE", help="a run's folder, a checkpoint, final/ or a PEFT adapter")
    export.add_argument("--output", required=True, metavar="DIR")
    export.add_argument("--merge-lora", action="store_true", help="write the whole model with the adapter merged in")
    export.add_argument("--best", action="store_true", help="the run's best checkpoint, not its newest")
    export.add_argument("--model", help="the model that the run started from, if it has moved")
    slurm = add("slurm", _slurm, "print, or submit, the sbatch script")
    slurm.add_argument("--submit", action="store_true")
    from_swift = add("from-swift", _from_swift, "print the config that matches an ms-swift script", with_config=False)
    from_swift.add_argument("script", metavar="SCRIPT.sh")
    add("check-rollout", _check_rollout, "test a GRPO config's rollout engine on this machine")
    return parser
