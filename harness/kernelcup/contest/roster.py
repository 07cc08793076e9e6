"""Who takes part. A name belongs to one team, be it the team's own or a member's."""

import hashlib
import re
import secrets
import unicodedata
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from msgspec import Struct

from kernelcup.contest.rules import Reason, Refusal
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.submission import NAME_CHARACTERS, name_key, now
from kernelcup.results.contests import Team, teams_by_name
from kernelcup.results.store import Store

# With this many random bits a plain hash is enough: nobody can try them all.
TOKEN_BYTES = 24
SESSION_LENGTH = timedelta(days=30)
# Persian, Sinhala, Mongolian and emoji are spelled with these invisible joiners and tags.
_JOINERS = re.compile("[\u200c\u200d\u180e\U000e0020-\U000e007f]")


class Member(NamedTuple):
    name: str
    team: Team


class Invitation(Struct, frozen=True):
    name: str
    team: str
    token: str


class Roster:
    def __init__(self, store: Store) -> None:
        self._store = store

    def invite(self, names: list[str], team: str | None, as_organisers: bool = False) -> list[Invitation]:
        """Invites all of them or none. Someone who is known already gets a further token."""
        with self._store.transaction():
            return [self._invite(_checked(name), team, as_organisers) for name in names]

    def member(self, token: str) -> Member:
        return self._holder(_digest(token))

    def sign_in(self, token: str) -> tuple[Member, str]:
        """Starts a browser's session and gives its key. It ends at sign-out, with its token or in time."""
        member = self.member(token)
        key, ends = secrets.token_urlsafe(TOKEN_BYTES), datetime.now(timezone.utc) + SESSION_LENGTH
        with self._store.transaction():
            self._store.query("DELETE FROM sessions WHERE ends < :now", now=now())
            self._store.put("sessions", digest=_digest(key), token=_digest(token), ends=ends)
        return member, key

    def signed_in(self, key: str) -> Member:
        query = "SELECT token FROM sessions WHERE digest = :digest AND ends > :now"
        for (token_digest,) in self._store.query(query, digest=_digest(key), now=now()):
            return self._holder(token_digest)
        raise Refusal(Reason.TOKEN, "Your session has ended. Sign in again.")

    def sign_out(self, key: str) -> None:
        self._store.write("DELETE FROM sessions WHERE digest = :digest", digest=_digest(key))

    def members(self) -> list[Member]:
        query = "SELECT members.name, teams.* FROM members JOIN teams ON team = teams.key ORDER BY teams.key"
        return [Member(name, Team(*team)) for name, *team in self._store.query(query)]

    def revoke(self, name: str) -> int:
        """Ends every token of a member or of a team, and counts those that still worked."""
        self._team_of(name)
        query = """UPDATE tokens SET revoked = :now WHERE revoked IS NULL
                   AND member IN (SELECT key FROM members WHERE :key IN (key, team)) RETURNING 1"""
        return len(self._store.write(query, now=now(), key=name_key(name)))

    def ban(self, name: str, reason: str | None) -> Team:
        """Without a reason, lifts the ban. An author who was never invited can be banned too."""
        with self._store.transaction():
            key = name_key(name)
            if key not in teams_by_name(self._store) and self._store.query(
                "SELECT 1 FROM runs WHERE author_key = :key LIMIT 1", key=key
            ):
                self._store.put("teams", key=key, name=name, is_organiser=False)
            team = self._team_of(name)
            if reason is None and team.banned_for is None:
                raise InputError(f"{team.name} is not banned.")
            self._store.query("UPDATE teams SET banned_for = :why WHERE key = :key", why=reason, key=team.key)
        return team

    def _holder(self, token_digest: str) -> Member:
        rows = self._store.query(
            """SELECT revoked, members.name, teams.* FROM tokens JOIN members ON member = members.key
               JOIN teams ON team = teams.key WHERE digest = :digest""",
            digest=token_digest,
        )
        if not rows:
            raise Refusal(Reason.TOKEN, "This server does not know that token. Ask the organiser for one.")
        revoked, name, *team = rows[0]
        if revoked:
            raise Refusal(Reason.TOKEN, "That token was revoked. Ask the organiser for a new one.")
        return Member(name, Team(*team))

    def _team_of(self, name: str) -> Team:
        teams = teams_by_name(self._store)
        if name_key(name) not in teams:
            raise InputError(f"Nobody is called '{name}'.{suggestion(name, teams)}")
        return teams[name_key(name)]

    def _invite(self, name: str, team_name: str | None, as_organiser: bool) -> Invitation:
        teams, key = teams_by_name(self._store), name_key(name)
        wanted = name if team_name is None else _checked(team_name)
        team = teams.get(name_key(wanted)) or Team(name_key(wanted), wanted, as_organiser, None)
        if team_name is not None and team.key != name_key(wanted):
            raise InputError(f"{wanted} is a member of {team.name}, so no other team can have that name.")
        if key in teams and teams[key] != team:
            raise InputError(f"The name {name} already belongs to the team {teams[key].name}.")
        if team.is_organiser != as_organiser:
            role = "organises: give --organiser" if team.is_organiser else "competes, and cannot organise"
            raise InputError(f"{team.name} {role}.")
        token = f"kc_{secrets.token_hex(TOKEN_BYTES)}"
        self._store.put("teams", **team._asdict())
        self._store.put("members", key=key, name=name, team=team.key)
        self._store.put("tokens", digest=_digest(token), member=key)
        return Invitation(name, team.name, token)


def _checked(name: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    visible = _JOINERS.sub("", name).strip()
    # A character that is unassigned here may be an emoji that is newer than this Python.
    is_printable = all(letter.isprintable() or unicodedata.category(letter) == "Cn" for letter in visible)
    if not visible or len(name) > NAME_CHARACTERS or not is_printable:
        raise InputError(f"'{name[:80]}' cannot be a name. Use 1 to {NAME_CHARACTERS} printable characters.")
    return name


def _digest(token: str) -> str:
    return hashlib.sha256(token.strip().encode(errors="replace")).hexdigest()
