"""What a server's command line names: its program and its files."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from pathlib import Path
from typing import Any

from llm_bench.config.secrets import MASK

_ASSIGNMENT = re.compile(r"\w+=")
_WRAPPERS = {"env", "exec", "nice", "nohup"}


def words(command: Any) -> list[str]:
    if isinstance(command, list | tuple):
        return [str(word) for word in command]
    if not isinstance(command, str):
        return []
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:  # the shell will complain of it
        return command.split()


def program(command: Any) -> str | None:
    if isinstance(command, str):
        command = command.replace(MASK, "masked")  # its brackets are no redirection
    return next((word for word in words(command) if not _ASSIGNMENT.match(word) and word not in _WRAPPERS), None)


def model_files(command: Any) -> list[Path]:
    return [Path(word.rpartition("=")[2]).expanduser() for word in words(command) if word.endswith(".gguf")]


def named_paths(command: Any) -> list[Path]:
    """Whatever may be a path, also inside quotes, JSON or `--flag=PATH`, and as a module or after `cd`."""
    line = " ".join(whole := words(command))
    parts = re.findall(r"""[^\s"'=:,;&|<>()@{}\[\]]+""", os.path.expandvars(line))
    names = [*whole, *(word.partition("=")[2] for word in whole), *parts]
    names += [f"{module.replace('.', '/')}.py" for flag, module in itertools.pairwise(parts) if flag == "-m"]
    folders = ["", *(folder for word, folder in itertools.pairwise(parts) if word == "cd")]
    paths = (Path(*map(os.path.expanduser, (folder, name))) for folder in folders for name in names if name)
    return list(dict.fromkeys(paths))
