"""Chat messages, as OpenAI and ShareGPT write them, and the turns that they make."""

from __future__ import annotations

import json
from typing import Any

from llm_bench.records import Message
from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.cells import structured
from llm_bench.workloads.formats.image_parts import is_image, part_of
from llm_bench.workloads.formats.rows import PARTS, FileError, Turn

_CHAT_ROLE_OF_SPEAKER = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "customer": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "agent": "assistant",
    "chatbot": "assistant",
    "tool": "tool",
    "function": "function",
}
# LLaMA-Factory's ShareGPT files have these two speakers for a call of a tool and for its result.
_CALL, _RESULT = "function_call", "observation"
_SPEAKER_AND_TEXT = ("role", "from", "content", "value")
_OTHER_FIELDS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content")


def is_message(entry: dict[str, Any]) -> bool:
    names = {key.lower() for key in entry}
    return bool(names & {"role", "from"}) and bool(names & {"content", "value"})


def chat_role(speaker: Any) -> str | None:
    return _CHAT_ROLE_OF_SPEAKER.get(str(speaker).strip().lower())


def parse_messages(entries: Any, line: int, rows: RowsBuilder) -> list[Message] | None:
    """None if an entry has an unknown speaker, or content that is neither text nor images."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise FileError("messages must be a list of objects with a role and content", line)
    messages: list[Message] = []
    for entry in entries:
        if plain := _plain_message(entry):
            messages.append(plain)
            continue
        fields = {key.lower(): value for key, value in entry.items() if value is not None}
        speaker = str(fields.get("role", fields.get("from"))).strip().lower()
        role = chat_role(speaker)
        content = fields.get("content", fields.get("value"))
        text = _text_of(content)
        others = {name: fields[name] for name in _OTHER_FIELDS if fields.get(name)}
        if speaker == _CALL:
            role = "assistant"
            if calls := _tool_calls(content, place=len(messages)):
                content = text = None
                others["tool_calls"] = calls
        elif speaker == _RESULT:
            role = "tool"
            if messages and (calls := messages[-1].get("tool_calls")) and _has_id(calls):
                others.setdefault("tool_call_id", calls[0]["id"])
        if text is not None and isinstance(content, list) and any(map(is_image, content)):
            others[PARTS] = [part_of(part, line, rows) if is_image(part) else _text_part(part) for part in content]
        only_calls = content is None and _calls_of(others)
        if role is None or (text is None and not only_calls):
            return None
        messages.append({"role": role, "content": text and without_lone_surrogates(text), **others})
        for name in fields:
            if name not in _SPEAKER_AND_TEXT and name not in _OTHER_FIELDS:
                rows.unused[f"a message's {name}"] = None
    return messages


def _plain_message(entry: dict[str, Any]) -> Message | None:
    """Nearly every message has only a known speaker and a text, and is spared the general path."""
    speaker, text = entry.get("role") or entry.get("from"), entry.get("content") or entry.get("value")
    if len(entry) == 2 and type(text) is str and type(speaker) is str and speaker in _CHAT_ROLE_OF_SPEAKER:
        return {"role": _CHAT_ROLE_OF_SPEAKER[speaker], "content": without_lone_surrogates(text)}
    return None


def _tool_calls(content: Any, place: int) -> Any:
    """{"name": ..., "arguments": ...}, or a list of such, as OpenAI writes calls. None for any other content."""
    value = structured(content)
    calls: list[dict[str, Any]] = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        arguments = call.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        function = {"name": call["name"], "arguments": without_lone_surrogates(text)}
        # Mistral's templates take only ids of nine letters and digits.
        calls.append({"id": f"c{place:05}{len(calls):03}", "type": "function", "function": function})
    return calls


def _has_id(calls: Any) -> bool:
    return isinstance(calls, list) and isinstance(calls[0], dict) and "id" in calls[0]


def _calls_of(message: Message) -> Any:
    return message.get("tool_calls") or message.get("function_call")


def _text_of(content: Any) -> str | None:
    """Content is a string, or a list of parts such as {"type": "text", "text": "Hello"}."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return None
    texts = []
    for part in content:
        if isinstance(part, dict) and is_image(part):
            continue
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            return None
        texts.append(part["text"])
    return "\n".join(texts)


def _text_part(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "text", "text": without_lone_surrogates(part["text"])}


def without_lone_surrogates(text: str) -> str:
    """Scraped chats hold halves of surrogate pairs, which no tokenizer takes."""
    if text.isascii():
        return text
    return text.encode(errors="replace").decode()


def split_into_turns(messages: list[Message], *, at_every_reply: bool, at_every_user: bool = False) -> list[Turn]:
    """A ShareGPT conversation is one request for each reply. A `messages` row is one request, history and all.

    A call of a tool stays in the history as the file has it, since the tool's result answers that very call.
    """
    turns: list[Turn] = []
    pending: list[Message] = []
    user_has_spoken = False
    for index, message in enumerate(messages):
        is_reply = message["role"] == "assistant" and user_has_spoken
        calls = _calls_of(message)
        if is_reply and ((at_every_reply and not calls) or index == len(messages) - 1):
            reference = (message["content"] or "") + (json.dumps(calls) if calls else "")
            turns.append(Turn(pending, reference=reference))
            pending = []
            user_has_spoken = False
        else:
            if at_every_user and user_has_spoken and message["role"] == "user":
                turns.append(Turn(pending))
                pending = []
            pending.append(message)
            if message["role"] in ("user", "tool", "function"):
                user_has_spoken = True
    if user_has_spoken:
        turns.append(Turn(pending, reference=None))
    return turns
