"""Who a browser is. Its cookie holds the key of a session, and never the token."""

import contextlib
import hmac
import re
from collections.abc import AsyncIterator

from fastapi import Request
from starlette.datastructures import FormData

from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Reason, Refusal
from kernelcup.server.exchanges import service_of

COOKIE = "kernelcup_session"
# A browser takes `//host` and `/\host` for another site, and drops tabs and line ends before it looks.
_OWN_PAGE = re.compile(r"/(?![/\\])[^\0-\x1f]*")


def member_of(request: Request) -> Member:
    if not (key := request.cookies.get(COOKIE)):
        raise Refusal(Reason.TOKEN, "That page is for those who are signed in.")
    return service_of(request).roster.signed_in(key)


def viewer_of(request: Request) -> Member | None:
    with contextlib.suppress(Refusal):
        return member_of(request)
    return None


def own_page(address: object) -> str:
    """Gives the address if it is one of this site's, so that signing in cannot lead to another site."""
    return address if isinstance(address, str) and _OWN_PAGE.fullmatch(address) else ""


def form_key(request: Request) -> str:
    """Gives a key that only a page served to this session can know."""
    return hmac.new(request.cookies.get(COOKIE, "").encode(), b"form", "sha256").hexdigest()


def refuse_other_sites(request: Request) -> None:
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    # Browsers send Sec-Fetch-Site only over TLS and to loopback.
    is_ours = (
        site == "same-origin" if site else origin is None or origin.partition("://")[2] == request.url.netloc
    )
    if not is_ours:
        raise Refusal(Reason.FORBIDDEN, "That form came from another site, and was ignored.")


@contextlib.asynccontextmanager
async def signed_form(request: Request) -> AsyncIterator[tuple[Member, FormData]]:
    refuse_other_sites(request)
    member = member_of(request)
    async with request.form(max_files=1) as form:
        if not hmac.compare_digest(str(form.get("key")).encode(errors="replace"), form_key(request).encode()):
            raise Refusal(Reason.FORBIDDEN, "That form is not from this sign-in. Load its page again.")
        yield member, form
