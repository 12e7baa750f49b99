"""Chat messages, as OpenAI and ShareGPT write them, and the turns that they make."""

from __future__ import annotations

from typing import Any

from llm_bench.records import Message
from llm_bench.workloads.formats.errors import FileError
from llm_bench.workloads.formats.rows import Turn

_CHAT_ROLE_OF_SPEAKER = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "bot": "assistant",
}


def parse_messages(entries: Any, line: int) -> list[Message] | None:
    """None if an entry has an unknown speaker, such as a tool, or content that is not text."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise FileError("messages must be a list of objects with a role and content", line)
    messages = []
    for entry in entries:
        fields = {key.lower(): value for key, value in entry.items()}
        speaker = fields.get("role", fields.get("from"))
        role = _CHAT_ROLE_OF_SPEAKER.get(str(speaker).strip().lower())
        text = _text_of(fields.get("content", fields.get("value")))
        if role is None or text is None:
            return None
        messages.append({"role": role, "content": without_lone_surrogates(text)})
    return messages


def _text_of(content: Any) -> str | None:
    """Content is a string, or a list of parts such as {"type": "text", "text": "Hello"}."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return None
    texts = []
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            return None
        texts.append(part["text"])
    return "\n".join(texts)


def without_lone_surrogates(text: str) -> str:
    """Scraped chats hold halves of surrogate pairs, which no tokenizer takes."""
    if text.isascii():
        return text
    return text.encode(errors="replace").decode()


def split_into_turns(messages: list[Message], *, at_every_reply: bool) -> list[Turn]:
    """A ShareGPT conversation is one request for each reply. A `messages` row is one request, history and all."""
    turns: list[Turn] = []
    pending: list[Message] = []
    user_has_spoken = False
    for index, message in enumerate(messages):
        is_reply = message["role"] == "assistant" and user_has_spoken
        if is_reply and (at_every_reply or index == len(messages) - 1):
            turns.append(Turn(pending, reference=message["content"]))
            pending = []
            user_has_spoken = False
        else:
            pending.append(message)
            if message["role"] == "user":
                user_has_spoken = True
    if user_has_spoken:
        turns.append(Turn(pending, reference=None))
    return turns
