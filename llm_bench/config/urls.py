"""The secrets in a URL."""

from llm_bench.config.secret_names import spans as secrets_in

__all__ = ["secrets_in"]
