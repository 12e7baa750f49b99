"""Finds a form of request that a server accepts, after it has refused the first."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Awaitable, Callable, Sequence

from llm_bench.backends.http.dialects import OPTIONAL_FIELDS, Dialect
from llm_bench.records import Reply

Accepts = Callable[[Dialect], Awaitable[bool]]  # sends one short request in that dialect
_REFUSING_STATUSES = (400, 404, 422)
# Some servers refuse with another status, or with an error event. They then name the field.
_FIELD = re.compile(rf"\b({'|'.join(field for field in OPTIONAL_FIELDS if field != 'n')}|max_(completion_)?tokens)\b")


def may_be_a_refused_form(reply: Reply) -> bool:
    if reply.status != "error" or reply.times:
        return False
    return reply.http_status in _REFUSING_STATUSES or bool(_FIELD.search(reply.error))


async def negotiate(wanted: Dialect, sent: Sequence[str], accepts: Accepts, sends_ids: bool) -> Dialect | None:
    """As much of `wanted` as the server accepts, or None if it accepts nothing. `sent` are the fields of its body.

    An error's text is not trusted to name the culprit, since some servers quote the whole request. This starts from the
    barest request instead, and puts the rest back one at a time.
    """
    if await accepts(wanted):
        return wanted
    optional = [field for field in OPTIONAL_FIELDS if field not in wanted.left_out]
    barest = dataclasses.replace(wanted.without(*optional), takes_ids=False)
    for dialect in (barest, barest.with_other_length_field()):
        if await accepts(dialect):
            break
    else:
        return None
    with_ids = dataclasses.replace(dialect, takes_ids=wanted.takes_ids)
    if not sends_ids or await accepts(with_ids):
        dialect = with_ids
    for field in optional:
        # A prompt that has become text brings a field that the first body lacked.
        is_needed = field in sent or (field == "add_special_tokens" and sends_ids and not dialect.takes_ids)
        if not is_needed or await accepts(dialect.with_field(field)):
            dialect = dialect.with_field(field)
    return dialect
