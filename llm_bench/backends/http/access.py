"""How a server is reached: its URL, its API key, the check of its certificate, and any proxy on the way."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import re
import socket
import ssl
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

_OTHER_NAME = (62, 64)  # OpenSSL's codes for a certificate of another host or address
USUAL_KEY_ENV = "OPENAI_API_KEY"
_PORTS = {"http": 80, "https": 443}


def parse_url(text: str) -> SplitResult | None:
    """None unless it is a valid URL of http or https."""
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in _PORTS and url.hostname and url.port != 0 and " " not in text:
            return url
    return None


def address(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or _PORTS[url.scheme]


def _authority(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _origin(url: SplitResult) -> str:
    return f"{url.scheme}://{_authority(url)}"


def _login(url: SplitResult, header: str) -> dict[str, str]:
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return {} if login == ":" else {header: f"Basic {b64encode(login.encode()).decode()}"}


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


def _is_loopback(url: SplitResult) -> bool:
    try:
        return ipaddress.ip_address(url.hostname or "").is_loopback
    except ValueError:
        return url.hostname == "localhost"


class Access:
    """To one server. `api_key_env` and `verify_tls` are the config's keys."""

    def __init__(
        self, url: str, proxy: str | None = None, verify_tls: bool = True, api_key_env: str | None = None
    ) -> None:
        self.url, self.proxy = urlsplit(url), urlsplit(proxy) if proxy else None
        self._verify_tls = verify_tls
        self._key_env = api_key_env or (USUAL_KEY_ENV if self._gets_the_usual_key else None)
        self.headers: dict[str, str] = {}
        self.name = _origin(self.url) + self.url.path.rstrip("/")
        if self.proxy:
            self.name += f" (through the proxy {_origin(self.proxy)})"

    @property
    def _gets_the_usual_key(self) -> bool:
        """That key is often set for another purpose, so it stays with OpenAI and on this machine."""
        if _is_loopback(self.url):
            return self.proxy is None or _is_loopback(self.proxy)
        return self.url.scheme == "https" and f".{self.url.hostname}".endswith(".api.openai.com")

    def credentials(self, key_header: str | None) -> dict[str, str]:
        key = os.environ.get(self._key_env, "").strip() if self._key_env else ""
        if not key:
            return {}
        is_bearer = "." in key  # as Azure's Entra tokens are, which are JWTs
        return {key_header: key} if key_header and not is_bearer else {"authorization": f"Bearer {key}"}

    def tls(self) -> ssl.SSLContext | None:
        if self.url.scheme != "https":
            return None
        context = ssl.create_default_context()
        if not self._verify_tls:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def around_path(self) -> tuple[str, str]:
        """What stands before each request's path, and its header lines.

        A proxy reads and forwards plain http, so it gets the whole URL and its login. In a tunnel it gets neither.
        """
        headers = {"host": _authority(self.url), "content-type": "application/json", "user-agent": "llm-bench"}
        headers |= _login(self.url, "authorization") | {name.lower(): value for name, value in self.headers.items()}
        if self.proxy and self.url.scheme == "http":
            return _origin(self.url), _lines(headers | _login(self.proxy, "proxy-authorization"))
        return "", _lines(headers)

    async def tunnel(self) -> socket.socket:
        """A socket that the proxy has joined to the server. Only TLS may pass through it."""
        assert self.proxy
        target = _authority(self.url) if self.url.port else f"{_authority(self.url).removesuffix(':')}:443"
        headers = {"host": target, "user-agent": "llm-bench"} | _login(self.proxy, "proxy-authorization")
        reader, writer = await asyncio.open_connection(*address(self.proxy))
        with contextlib.closing(writer):
            writer.write(f"CONNECT {target} HTTP/1.1\r\n{_lines(headers)}\r\n".encode())
            try:
                status = re.match(rb"HTTP/1\.\d (\d{3})", await reader.readuntil(b"\r\n\r\n"))
            except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                status = None
            if status is None:
                raise ConnectionError("the proxy gives no HTTP answer to CONNECT")
            if not status[1].startswith(b"2"):
                raise ConnectionError(f"the proxy refuses the tunnel with HTTP {int(status[1])}")
            return writer.get_extra_info("socket").dup()

    def key_advice(self) -> str:
        """For a server that refuses the credentials."""
        if name := self._key_env:
            return f"Put its key in the environment variable {name}, or name another variable in backend.api_key_env."
        return (
            "Set backend.api_key_env to the environment variable that holds its key. "
            f"By default, {USUAL_KEY_ENV} goes only to OpenAI and to loopback."
        )

    def advice(self, error: BaseException | None = None) -> str:
        """For a server that cannot be reached."""
        if isinstance(error, ssl.SSLCertVerificationError):
            is_other_name = error.verify_code in _OTHER_NAME
            first = "Use its name in backend.base_url" if is_other_name else "Set SSL_CERT_FILE to trust its authority"
            advice = f"{first}, or set backend.verify_tls=false to accept any certificate."
        elif self.proxy:
            advice = "Check backend.proxy and the login in it, backend.base_url, and that the server is running."
        else:
            advice = "Check that the server is running, and backend.base_url."
        # A proxy changes the figures, so one in the environment is only ever suggested.
        usual = (f"{kind}_proxy" for kind in (self.url.scheme, "all", "https", "http"))
        name = next((each for name in usual for each in (name.upper(), name) if os.environ.get(each)), None)
        if name and not self.proxy:
            advice += f" {name} is set, but is not used. To go through it, set 'backend.proxy=${{oc.env:{name}}}'."
        return advice
