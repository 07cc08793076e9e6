"""A connection to a kernelcup server, which carries the caller's token."""

import os
from typing import Any

import httpx

from kernelcup.model.errors import InputError

TOKEN_VARIABLE = "KERNELCUP_TOKEN"
TIMEOUT_S = 60.0
# A client waits this long for a server that is being restarted.
RESTART_S = 300.0
PROXY_FAILURES = (502, 503, 504)


class Unreachable(InputError):
    pass


def own_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"${TOKEN_VARIABLE} holds characters that no token has.")
    return token


def connect(address: str, **settings: Any) -> tuple[str, httpx.Client]:
    """Gives the server's whole URL, and a client for the routes under its `/api/`."""
    # A bare host is a proxy's, whose redirect to TLS would come after the token had gone in the clear.
    scheme = "" if "://" in address else "http://" if ":" in address else "https://"
    url = f"{scheme}{address}".rstrip("/")
    headers = {"Authorization": f"Bearer {token}"} if (token := own_token()) else {}
    try:
        return url, httpx.Client(base_url=f"{url}/api/", headers=headers, timeout=TIMEOUT_S, **settings)
    except httpx.InvalidURL as error:
        raise InputError(f"'{address}' is not a server's address: {error}.") from None
