"""What a backend that takes `Request.cache_salt` must do with it."""

import contextlib

from llm_bench.backends.base import Traffic
from llm_bench.backends.contract import Contract, collect
from llm_bench.backends.openai import OpenAI
from llm_bench.records import Request


def hits_by_salt(backend, prompt, **fields):
    """Whether the prompt was found in the cache, under the salts a, a, b and a."""
    hits = []
    for salt in "aaba":
        backend.submit(next(Contract.ids), Request(prompt, 1, conversation=1, cache_salt=salt, **fields))
        hits.append(collect(backend, 1)[0].cached_tokens > 0)
    return hits


@contextlib.contextmanager
def client_of(url, traffic=None, **keys):
    """A started `backend=openai`, for a URL or for the server that a backend has started."""
    if not isinstance(url, str):
        url, keys["headers"] = url.pools[0].name, url.pools[0].access.headers
    backend = OpenAI(base_url=url, **keys).create()
    try:
        backend.plan_for(traffic or Traffic())
        backend.start()
        yield backend
    finally:
        backend.stop()
