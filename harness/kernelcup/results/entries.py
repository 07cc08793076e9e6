"""Entries in the store. Each file of a folder or a library is kept once, however many entries have it."""

from typing import Any

import msgspec

from kernelcup.model.entry import Entry, digest_of
from kernelcup.results.database import Database, as_text


def put_entry(database: Database, entry: Entry) -> str:
    """Gives the entry's key."""
    document = msgspec.to_builtins(entry)
    if database.query("SELECT 1 FROM entries WHERE key = :key", key=(key := digest_of(document))):
        return key
    if len(entry.files) + len(entry.assets) > 1:
        document["file_keys"] = {}
        for kind in ("files", "assets"):
            keys = document["file_keys"][kind] = {}
            for name, content in document.pop(kind).items():
                keys[name] = digest_of(content)
                database.put("files", key=keys[name], content=content)
    database.put("entries", key=key, document=as_text(document))
    return key


def whole_entry(database: Database, stored: str) -> dict[str, Any]:
    """Gives a stored entry's document with its files back in it."""
    document: dict[str, Any] = msgspec.json.decode(stored)
    query = "SELECT key, content FROM files WHERE key IN (SELECT value FROM json_each(:keys))"
    for kind, keys in document.pop("file_keys", {}).items():
        contents = dict(database.query(query, keys=as_text(list(keys.values()))))
        document[kind] = {name: contents.get(key) for name, key in keys.items()}
    return document
