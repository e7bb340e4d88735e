"""The settings of one `sft` or `rlhf` command of `swift` or `megatron`."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qvltrain.commands.from_swift import flags
from qvltrain.commands.from_swift.script import ASSIGNMENT, LARGEST_FILE, Command
from qvltrain.commands.from_swift.values import count, mapping, text
from qvltrain.commands.from_swift.words import Word
from qvltrain.config.text_files import read_text
from qvltrain.config.yaml_files import parse_yaml
from qvltrain.errors import UserError

# `swift sft`, `megatron sft`, `python -m swift.cli.sft`, `torchrun .../swift/cli/_megatron/sft.py` and the like.
CALL = re.compile(r"(?:.*/)?(?:(megatron)|swift(?:[./]cli[./](_megatron[./])?(?:main|(\w+))(?:\.py)?)?)")
LAUNCHER_OPTIONS = {"nproc_per_node": "NPROC_PER_NODE", "num_gpus": "NPROC_PER_NODE", "nnodes": "NNODES"}
LAUNCHER_OPTIONS |= {"num_nodes": "NNODES", "master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
LAUNCHER_OPTIONS |= {"node_rank": "NODE_RANK", "machine_rank": "NODE_RANK", "num_machines": "NNODES"}
LAUNCHER_OPTIONS |= {"num_processes": "WORLD_SIZE"}  # accelerate's, on all nodes
SECRET = re.compile(r"(?i)(^|_)(token|secret|password|key|webhook_url)$")


class Call(NamedTuple):
    program: str
    verb: str
    start: int
    first_flag: int

    def __str__(self) -> str:
        return f"{self.program} {self.verb}"


def find_call(command: Command) -> Call | None:
    words = [word.text for word in command.words]
    if words[0] in ("echo", "printf", "cd", "pip", "conda", "source", "which", "mkdir"):
        return None
    for number, word in enumerate(words):
        if call := CALL.fullmatch(word):
            program, verb = "megatron" if call[1] or call[2] else "swift", "".join(words[number + 1 : number + 2])
            if call[3]:
                return Call(program, call[3], number, number + 1)
            if re.fullmatch(r"[a-z][a-z_-]+", verb) and not CALL.fullmatch(verb):
                return Call(program, verb, number, number + 2)
    return None


class Job:
    """`given` holds the words of each flag and variable; `spelling`, what the script calls it."""

    def __init__(self, command: Command, place: str) -> None:
        call = find_call(command)
        assert call is not None
        self.program, self.verb, start, first_flag = call
        self.place, self.unexported = place, command.unexported
        self.given: dict[str, list[Word]] = {}
        self.spelling: dict[str, str] = {}
        self.implied: dict[str, str] = {}  # what a flag that is not given stands at, in place of `swift`'s default
        self.remarks: list[str] = []
        for name, word in command.environment.items():
            self.set_variable(name, word)
        self._read_launcher(command.words[:start])
        self._read_flags(command.words[first_flag:])
        for name, value in self.get("model_kwargs", mapping, {}).items():
            self.set_variable(str(name).upper(), Word(str(value)), f"--model_kwargs {name}")

    def get(self, name: str, kind: Callable[[list[str]], Any] = text, default: Any = None) -> Any:
        if name not in self.given:
            return kind([self.implied[name]]) if name in self.implied else default
        words = self.given[name]
        respelt = flags.RESPELT.get(name, {})
        try:
            return kind([respelt.get(word.text.lower(), word.text) for word in words])
        except UserError as error:
            raise self.error(name, str(error)) from None
        except ValueError as expected:
            whole = Word.join(words, " ")
            advice = "" if whole.known else f" ({'; '.join(whole.doubts)}). Export it, or write its value in the script"
            raise self.error(name, f"expected {expected}, got {whole.text!r}{advice}") from None

    def error(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.place}: {self.spelling.get(name, name)}: {problem}")

    def show(self, name: str) -> str:
        """As the script has it, but without the values that may be secrets."""
        if name not in self.given:
            return f"--{name} {self.implied[name]}, the default"
        if SECRET.search(name) or (name.isupper() and name not in flags.KNOWN) or name.startswith("$"):
            return self.spelling[name]
        values = " ".join(word.text for word in self.given[name])
        return f"{self.spelling[name]}{'=' if name.isupper() else ' '}{values}".strip()

    def set_variable(self, name: str, word: Word, spelling: str | None = None) -> None:
        # A variable in lower case is the shell's business, and must not pass for a flag.
        key = name if name.isupper() else f"${name}"
        self.given[key], self.spelling[key] = [word], spelling or name

    def _read_launcher(self, words: list[Word]) -> None:
        for word, following in zip(words, [*words[1:], Word("")]):
            if assignment := re.match(ASSIGNMENT, word.text):
                self.set_variable(assignment[1], word.saying(word.text[assignment.end() :]))
            elif word.text.startswith("--"):
                option, equals, value = word.text[2:].partition("=")
                if name := LAUNCHER_OPTIONS.get(option.replace("-", "_")):
                    self.set_variable(name, word.saying(value) if equals else following, f"--{option}")
                else:
                    self.remarks.append(f"--{option} belongs to the launcher, and was not read; see to the devices.")
        if self.spelling.get("WORLD_SIZE") == "--num_processes":
            per_node = self.get("WORLD_SIZE", count) // self.get("NNODES", count, 1)
            self.set_variable(
                "NPROC_PER_NODE", self.given.pop("WORLD_SIZE")[0].saying(str(per_node)), "--num_processes"
            )

    def _read_flags(self, words: list[Word]) -> None:
        if words and words[0].text.endswith((".yaml", ".yml", ".json")):
            words = [Word("--config"), *words]
        values: list[Word] | None = None
        for word in words:
            if flag := re.fullmatch(r"(?s)--([\w-]+)(?:=(.*))?", word.text):
                values = self._set_flag(flag[1], [] if flag[2] is None else [word.saying(flag[2])])
            elif not word.known and re.fullmatch(r"\$\{?\w+\}?", word.text) and values != []:
                self.remarks.append(f"{word.doubts[0]}, so it was taken to add nothing to the command.")
            elif not word.text.strip() and word.text:
                self.remarks.append("A backslash is followed by a blank, so the command may end sooner than meant.")
            elif values is None:
                raise UserError(f"{self.place}: expected a flag after `{self.program} {self.verb}`, got {word.text!r}")
            else:
                values.append(word)
        if (file := self.get("config")) is not None:
            self._read_config_file(file)

    def _set_flag(self, written: str, values: list[Word]) -> list[Word]:
        name = written.replace("-", "_").lower()
        if name.startswith("no_") and name[3:] in flags.KNOWN:
            name, values = name[3:], [Word("false")]
        # argparse takes the start of a flag for the flag.
        longer = [known for known in flags.KNOWN if known.startswith(name)]
        if len(longer) == 1 and len(longer[0]) - len(name) <= 2:
            name = longer[0]
        name = flags.RENAMED.get(name, name)
        self.given[name], self.spelling[name] = values, f"--{written}"
        return values

    def _read_config_file(self, file: str) -> None:
        """Its settings count where the command gives none."""
        settings = parse_yaml(read_text(Path(file), LARGEST_FILE), file)
        if not isinstance(settings, dict) or not isinstance(settings.get("ENV") or {}, dict):
            raise UserError(f"{self.place}: {file} is not a YAML or JSON file of ms-swift's flags")
        given, spelling = dict(self.given), dict(self.spelling)
        for name, value in (settings.pop("ENV", None) or {}).items():
            self.set_variable(str(name), Word(str(value)))
        for name, value in settings.items():
            items = (
                value
                if isinstance(value, list)
                else [json.dumps(value, default=str) if isinstance(value, dict) else value]
            )
            if value is not None:
                self._set_flag(str(name), [Word(str(item)) for item in items])
        self.given |= given
        self.spelling |= spelling
        self.remarks.append(f"{self.show('config')} was read; its settings are named here as flags.")
