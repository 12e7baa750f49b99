"""Keeps secrets out of files, logs and the console, and leaves harmless values as they are.

A secret is always masked in its own place. Its text is also masked wherever else it turns up, unless it is an
ordinary word there: `ollama` may be an API key, and is a part of the model's name `ollama/llama3`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from llm_bench.config.masking import MASK, REFERENCE, fingerprint, marked, occurrences, printable, replaced
from llm_bench.config.options import flatten
from llm_bench.config.overrides import unquoted
from llm_bench.config.secret_names import Secrecy, is_secret, is_url, of_key, of_name, spans

# A launch's config has this key if it needs it, and the stored one never does. Under `named` are the dotted keys that
# draw on the environment, with `${oc.env:NAME}` for each variable. Under `env_set` are the variables that Hydra sets.
ENVIRONMENT = "_environment_"

# What people give as a key to a server that needs none.
_PLACEHOLDERS = {"", "empty", "none", "null", "dummy", "ollama", "lm-studio", "not-needed", "sk-no-key-required", MASK}
# These keys name what is measured and where. Only a certain secret is masked in them.
_NAMING_KEYS = {"model", "model_root", "served_model_name", "tokenizer", "path", "name", "output_dir", "python"}
_SHORTEST_WORTH_SEARCHING = 6
_LOGIN = re.compile(r"(?<=://)[^\s/@:<$]*:[^\s/@]+(?=@)")
_PLAIN_VALUE = re.compile(rf"([\w.,:/+|~-]|{REFERENCE.pattern})*")
_EXCERPT_CHARACTERS = 500


class _Secret(NamedTuple):
    text: str
    secrecy: Secrecy
    is_own: bool = True  # it is the config's, and does not merely stand in the environment
    mask: str = MASK

    @property
    def is_distinctive(self) -> bool:
        """Whether it is unlikely to turn up in a text by chance."""
        has_both = re.search(r"\d", self.text) and re.search(r"[^\d.-]", self.text)
        return len(self.text) >= 12 or (len(self.text) >= 8 and bool(has_both))

    def is_worth_searching(self, names: str) -> bool:
        """Whether to mask it in logs and errors. `names` are the values of the config's naming keys."""
        is_certain = self.secrecy == Secrecy.CERTAIN
        if self.text.lower() in _PLACEHOLDERS or (self.text in names and not (is_certain and self.is_distinctive)):
            return False
        if is_certain or self.is_own:
            return (is_certain and self.is_own) or len(self.text) >= _SHORTEST_WORTH_SEARCHING
        return self.is_distinctive


def _mapped(
    tree: Any, change: Callable[[Any, str, Sequence[Any] | None], Any], key: str = "", before: list[Any] | None = None
) -> Any:
    """`change` gets each value, its dotted key and, for an item of a list, the last few items before it."""
    if isinstance(tree, Mapping):
        return {name: _mapped(inner, change, f"{key}.{name}".removeprefix(".")) for name, inner in tree.items()}
    if isinstance(tree, list | tuple):
        return [_mapped(item, change, key, list(tree[max(0, at - 8) : at])) for at, item in enumerate(tree)]
    return change(tree, key, before)


def _secrets_in(value: Any, key: str, before: Sequence[Any] | None) -> Iterator[_Secret]:
    text = str(value).strip()
    found = [(text, secrecy)] if (secrecy := of_key(key, value)) else []
    if key == "backend.api_key_env":
        found = [(os.environ.get(text if value else "OPENAI_API_KEY", "").strip(), Secrecy.CERTAIN)]
    elif not found and _may_hold_secrets(value, key, before):
        found = [(text[start:end], secrecy) for start, end, secrecy in spans(text, key, before)]
        for user, password in re.findall(r"://([^\s/@:]*):?([^\s/@]*)@", text):  # and as a header carries the two
            found += [(password, Secrecy.CERTAIN), (unquote(f"{user}:{password}"), Secrecy.CERTAIN)]
    for part, secrecy in found:
        unescaped = re.sub(r"""\\(.)|["']""", r"\1", part)
        # The last word is the token of "Bearer TOKEN".
        yield from (_Secret(each, secrecy) for each in {part, unquote(part), unescaped, part.rpartition(" ")[2]})
        inner = re.findall(r'\w=([^;,\s]+)|"([^"]+)"(?!\s*:)', part)  # of cookies, and of a list in JSON
        yield from (_Secret(cookie or item, Secrecy.POSSIBLE) for cookie, item in inner)


def _may_hold_secrets(value: Any, key: str, before: Sequence[Any] | None) -> bool:
    """A command's word may be a number. A workload's texts are prompts and schemas, which may well say `password`."""
    if key.startswith("workload."):
        return isinstance(value, str) and is_url(key, value)
    return isinstance(value, str) or bool(before and isinstance(before[-1], str))


def _masked(value: Any, key: str, before: Sequence[Any] | None, for_id: bool = False) -> Any:
    """A part that may be harmless keeps a fingerprint, so that two URLs which differ in it do not look alike."""
    text, masks = str(value), []
    for start, end, secrecy in spans(text, key, before) if _may_hold_secrets(value, key, before) else ():
        if secrecy == Secrecy.CERTAIN:
            masks.append((start, end, MASK))
        elif not for_id:
            masks.append((start, end, _with_fingerprint(text[start:end])))
    return replaced(text, masks) if masks else value


def _with_fingerprint(part: str) -> str:
    return part if re.fullmatch(rf"{MASK}(~\w+)?", part) else f"{MASK}~{fingerprint(part)}"


def only_names(value: Any) -> bool:
    """Whether it has nothing to hide but a variable's name."""
    return bool(re.fullmatch(rf"""["']?(Bearer |Basic )?{REFERENCE.pattern}["']?""", str(value)))


def has_written_secret(key: str, value: Any) -> bool:
    """For a value as the user wrote it, with its interpolations unresolved."""
    value = unquoted(value) if isinstance(value, str) else value
    return not re.fullmatch(r"\$\{[\w.]+\}", str(value)) and MASK in str(_mapped(value, Redactor({})._value, key))


def public_url(url: str) -> str:
    return str(_masked(url, "url", None))


def without_credentials(config: Mapping[str, Any]) -> dict[str, Any]:
    """What ids are made from: a command or a URL stands without its secrets, and everything else as it is."""

    def change(value: Any, key: str, before: Sequence[Any] | None) -> Any:
        is_stripped = key == "backend.command" or is_url(key, str(value))
        return _masked(value, key, before, for_id=True) if is_stripped else value

    stripped = _mapped(config, change)
    if isinstance(command := stripped["backend"].get("command"), list) and MASK in str(command):
        stripped["backend"]["command"] = list(map(str, command))  # stored ids were made so
    return dict(stripped)


def fingerprints(config: Mapping[str, Any]) -> dict[str, str]:
    """Of the masked values that may change what is measured, such as a header that chooses a tenant."""
    flat = flatten({key: value for key, value in config.items() if key != ENVIRONMENT})
    return {key: fingerprint(str(flat[key])) for key in flat if of_key(key, flat[key]) == Secrecy.POSSIBLE}


class Redactor:
    """Knows the secrets of one config and of the environment."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = {key: value for key, value in config.items() if key != ENVIRONMENT}
        environment = config.get(ENVIRONMENT, {})
        self._named: dict[str, Any] = environment.get("named", {})
        secrets = [
            _Secret(os.environ.get(name, "").strip(), Secrecy(1 + bool(of_name(name))), mask=f"${{oc.env:{name}}}")
            for name in dict.fromkeys(REFERENCE.findall(str(self._named)))
        ]
        secrets += (_Secret(os.environ[name].strip(), of_name(name), False) for name in os.environ if of_name(name))
        _mapped([self._config, environment.get("env_set")], lambda *leaf: secrets.extend(_secrets_in(*leaf)))
        flat = flatten(self._config) | self._named
        names = " ".join(str(value) for key, value in flat.items() if key.rpartition(".")[2] in _NAMING_KEYS)
        self._secrets = [each for each in dict.fromkeys(secrets) if each.is_worth_searching(names)]

    def _without(self, text: str, is_sought: Callable[[_Secret], bool], in_pieces: bool = False) -> str:
        masks = (
            (*span, each.mask)
            for each in filter(is_sought, self._secrets)
            for span in occurrences(each.text, text, in_pieces and each.is_own and not re.search(r"^/|\s", each.text))
        )
        return replaced(text, masks)

    def text(self, text: str) -> str:
        """A message or a log, made safe to store and to print."""
        return printable(self._without(_LOGIN.sub(MASK, text), bool, in_pieces=True))

    def excerpt(self, text: str) -> str:
        """The start of a text, on one line. It is masked before it is cut, since a cut secret is hard to find."""
        return " ".join(self.text(text).split())[:_EXCERPT_CHARACTERS]

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A value that is more than a word, a number or a path may be a command line with a key in it."""
        masked = self.tree(environment)
        return {
            name: text if _PLAIN_VALUE.fullmatch(text) else _with_fingerprint(text) for name, text in masked.items()
        }

    def config(self, tree: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Its own config, with variables by their names. Or other keys that are not the environment's, as a case's."""
        return dict(_mapped(self._by_name(self._config, "") if tree is None else tree, self._value))

    def _by_name(self, value: Any, key: str, named: Any = None) -> Any:
        """A number stays, since the analysis computes with it."""
        named = self._named.get(key, named)
        if isinstance(value, Mapping):
            return {name: self._by_name(each, f"{key}.{name}".lstrip("."), named) for name, each in value.items()}
        if isinstance(named, list):
            return named
        return _mapped(value, lambda leaf, *_: named if named and isinstance(leaf, str) else leaf)

    def tree(self, value: Any, key: str = "") -> Any:
        """What an engine or the environment reports, as nested dicts and lists."""

        def change(value: Any, key: str, before: Sequence[Any] | None) -> Any:
            if isinstance(value := self._value(value, key, before), str):
                return marked(self._without(value, lambda each: each.is_distinctive and each.mask != MASK), value)
            return value

        return _mapped(value, change, key.removeprefix("."))

    def _value(self, value: Any, key: str, before: Sequence[Any] | None) -> Any:
        if is_secret(key, value) and not only_names(value):
            return MASK
        if not isinstance(value := _masked(value, key, before), str):
            return value
        is_name = key.rpartition(".")[2] in _NAMING_KEYS

        def is_sought(secret: _Secret) -> bool:
            return secret.is_distinctive and (secret.secrecy == Secrecy.CERTAIN or not (is_name or secret.mask != MASK))

        return self._without(value, is_sought)
