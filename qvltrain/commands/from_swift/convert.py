"""`qvltrain from-swift`: an ms-swift script to the config of the same job. It imports no torch and runs nothing."""

import os
import typing
from pathlib import Path
from typing import Literal

from qvltrain.commands.from_swift import flags, mapping, megatron, tasks
from qvltrain.commands.from_swift.draft import Draft
from qvltrain.commands.from_swift.job import Job, find_call
from qvltrain.commands.from_swift.quantization import map_quantization
from qvltrain.commands.from_swift.script import Command, Script
from qvltrain.commands.from_swift.words import Word
from qvltrain.config import Config, load_config
from qvltrain.errors import UserError

TRAINING_VERBS = ("sft", "rlhf")


def convert_script(path: str | os.PathLike[str]) -> str:
    """The YAML for the script's first training command."""
    script = Script(Path(path), os.environ)
    calls = [(command, call) for command in script.commands if (call := find_call(command))]
    chosen = next((command for command, call in calls if call.verb in TRAINING_VERBS), None)
    if chosen is None:
        found = f"; `{calls[0][1]}` is unsupported" if calls else ""
        raise UserError(f"{path}: no `sft` or `rlhf` command of `swift` or `megatron`{found}")
    job = Job(chosen, f"{path}:{chosen.line}")
    server = next((command for command, call in calls if call.verb == "rollout" and job.verb == "rlhf"), None)
    if server is not None and _take_scheduler(job, Job(server, f"{path}:{server.line}")):
        job.remarks.append(f"Of line {server.line}, `swift rollout`, only the scheduler's flags were converted.")
        calls = [(command, call) for command, call in calls if command is not server]
    job.remarks += [
        f"Line {command.line}, `{call}`, was not converted." for command, call in calls if command is not chosen
    ]
    job.remarks += _remarks(script.commands, chosen)
    for option, value in script.sbatch.items():
        job.set_variable(f"SBATCH_{option.upper()}", Word(value), f"#SBATCH --{option}")
    return convert_job(job).to_yaml(f"From {Path(path).name}, line {chosen.line}: {job.program} {job.verb}.")


def convert_job(job: Job) -> Draft:
    draft = Draft(job)
    if job.program == "megatron":
        megatron.translate(draft)
    task = tasks.map_task(draft)
    mapping.map_model(draft)
    mapping.map_data(draft, task)
    mapping.map_optimiser(draft)
    mapping.map_length(draft)
    mapping.map_records(draft)
    processes = mapping.map_hardware(draft)
    map_quantization(draft)
    if job.program == "megatron":
        processes = megatron.map_rest(draft, processes)
    kinds = task.map_settings(draft, processes)
    kinds |= {"new LoRA"} if "model.lora" in draft.values else set()
    kinds |= {"new LoRA with dropout"} if "new LoRA" in kinds and task.dropout else set()
    kinds |= {"interleaved"} if "interleave_prob" in job.given else set()
    for direct in flags.DIRECT:
        if direct.only is None or direct.only in kinds:
            _map_direct(draft, direct)
    try:
        load_config(draft.nested())
    except UserError as error:
        sources = draft.sources.get(str(error).partition(":")[0], [])
        raise UserError(f"{job.place}: {''.join(f'{job.show(name)}: ' for name in sources)}{error}") from None
    return draft


def _take_scheduler(job: Job, server: Job) -> bool:
    """With a vLLM server, ms-swift runs the scheduler there. Here the trainer runs it."""
    if "multi_turn_scheduler" not in server.given:
        return False
    plugins = {word.text: word for one in (job, server) for word in one.given.get("external_plugins", [])}
    for name in ("multi_turn_scheduler", "max_turns", "external_plugins"):
        if name in server.given:
            job.given[name] = [*plugins.values()] if name == "external_plugins" else server.given[name]
            job.spelling[name] = server.spelling[name]
    return True


def _map_direct(draft: Draft, direct: flags.Direct) -> None:
    if direct.name == "max_completion_length" and "max_new_tokens" in draft.job.given:
        return
    choices = _choices(direct.key)
    if choices and draft.job.get(direct.name, default=choices[0]).lower() not in choices:
        draft.refuse(direct.name, f"supported are {', '.join(choices)}")
    else:
        key = direct.key.replace("grpo.rollout.", f"{draft.values['task']}.rollout.")
        draft.copy(direct.name, key, direct.kind, direct.default)


def _choices(key: str) -> tuple[str, ...]:
    """The values of a key that takes only certain words."""
    kind: typing.Any = Config
    for name in key.split("."):
        kind = typing.get_type_hints(kind).get(name) if isinstance(kind, type) else None
    return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()


def _remarks(commands: list[Command], chosen: Command) -> list[str]:
    """What else in the script bears on the job."""
    remarks, before = [], True
    for command in commands:
        before &= command is not chosen
        first, *rest = (word.text for word in command.words)
        if first.startswith("--"):
            lost = ", ".join(word.partition("=")[0] for word in [first, *rest] if word.startswith("--"))
            remarks.append(f"Line {command.line} is cut off from its command, so ms-swift never got {lost}.")
        elif before and first == "cd" and rest:
            remarks.append(f"Paths are relative to {rest[-1]}, where line {command.line} goes.")
        elif before and first in ("source", ".") and rest:
            remarks.append(f"{rest[0]}, which line {command.line} sources, was not read.")
    return remarks
