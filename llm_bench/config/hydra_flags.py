"""The flags with which Hydra describes itself: --info, --hydra-help and --shell-completion."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import re
from collections.abc import Sequence

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from llm_bench.config.hydra_api import Composer
from llm_bench.config.hydra_keys import environment_with

_PARTS = {
    "all": ("plugins", "searchpath", "defaults-tree", "defaults"),
    "config": ("searchpath", "defaults-tree", "defaults"),
}


def _hydra(composer: Composer) -> Hydra:
    return Hydra("llm-bench", composer.loader)


def info(composer: Composer, topic: str, overrides: Sequence[str], config_yaml: str) -> str:
    """Hydra would print the config with its secrets, so `config_yaml` stands in for that part."""
    root, text = logging.getLogger(), io.StringIO()
    handlers, level, hydra_config = root.handlers, root.level, HydraConfig.instance().cfg
    try:
        with contextlib.redirect_stdout(text):
            for part in _PARTS.get(topic, (topic,)):
                root.handlers = []  # Hydra adds one each time
                _hydra(composer).show_info(part, composer.config_name, list(overrides), RunMode.RUN)
    finally:
        root.handlers, HydraConfig.instance().cfg = handlers, hydra_config
        root.setLevel(level)
    return text.getvalue() + (f"\nConfig\n******\n{config_yaml}" if topic in _PARTS else "")


def hydra_help(composer: Composer, parser: argparse.ArgumentParser) -> str:
    config = composer.master
    return _hydra(composer).get_help(config.hydra.hydra_help, config, parser, resolve=False)


def complete(composer: Composer, words: Sequence[str]) -> None:
    """Prints a script for `install=SHELL` and `uninstall=SHELL`, and that script calls it with `query=SHELL`."""
    program, _, rest = os.environ.get("COMP_LINE", "").partition(" ")
    # Hydra would stop at a subcommand, at a flag that it does not know, or at a key that the config file omits.
    *earlier, last = rest.split(" ")
    groups = [word for word in earlier if re.fullmatch(r"[\w/]+=[\w.]+", word)]
    with environment_with({"COMP_LINE": " ".join([program, *groups, "" if last.startswith("-") else last])}):
        _hydra(composer).shell_completion(composer.config_name, list(words))
