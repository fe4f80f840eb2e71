"""Committed entries as a forest in SQLite. Rows only: the policy is in `embedded`."""

import bisect
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvpool.errors import PoolError
from kvpool.index import MAX_TAGS, PAGE, digest
from kvpool.v1 import pool_pb2 as pb

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, parent INTEGER, name TEXT NOT NULL UNIQUE,
    size INTEGER NOT NULL, checksum BLOB NOT NULL, snapshot INTEGER NOT NULL,
    -- Keys, tokens and bytes from the chain's start to this entry's end.
    depth INTEGER NOT NULL, tokens INTEGER NOT NULL, chain_size INTEGER NOT NULL,
    used INTEGER NOT NULL, children INTEGER NOT NULL DEFAULT 0, last_key BLOB NOT NULL,
    space INTEGER NOT NULL REFERENCES spaces);
CREATE INDEX leaves ON entries (used) WHERE children = 0;
CREATE INDEX by_parent ON entries (parent);
CREATE INDEX snapshots ON entries (space, last_key) WHERE snapshot;
CREATE TABLE spaces (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE,
    engine TEXT NOT NULL, tenant TEXT NOT NULL, adapter TEXT NOT NULL, model TEXT NOT NULL,
    entries INTEGER NOT NULL, size INTEGER NOT NULL);
CREATE INDEX by_space ON entries (space, depth);
CREATE TABLE keys (space INTEGER, key BLOB, size INTEGER, entry INTEGER, position INTEGER,
    PRIMARY KEY (space, key, size, entry)) WITHOUT ROWID;
CREATE INDEX keys_by_entry ON keys (entry);
CREATE TABLE tags (id INTEGER PRIMARY KEY AUTOINCREMENT, tag TEXT NOT NULL,
    space INTEGER NOT NULL, entry INTEGER NOT NULL, UNIQUE (tag, space));
CREATE INDEX tags_by_entry ON tags (entry);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Entry(NamedTuple):
    id: int
    parent: int | None
    name: str
    size: int
    checksum: bytes
    snapshot: bool
    depth: int
    tokens: int
    chain_size: int
    used: int
    children: int
    last_key: bytes
    space: int

    @property
    def blob(self) -> pb.Blob:
        return pb.Blob(name=self.name, size_bytes=self.size, checksum=self.checksum)


class Totals(NamedTuple):
    entries: int
    size: int
    keys: int


class Finder:
    """Enough for a look-up. On a connection of its own, it never waits for a writer."""

    def __init__(self, path: Path | str) -> None:
        self.db = sqlite3.connect(path, check_same_thread=False)

    def _value(self, sql: str, *args: object) -> Any:
        row = self.db.execute(sql, args).fetchone()
        return row[0] if row else None

    def _entries(self, sql: str, *args: object) -> list[Entry]:
        return [Entry(*row) for row in self.db.execute(sql, args)]

    def _entry(self, where: str, *args: object) -> Entry | None:
        return next(iter(self._entries(f"SELECT * FROM entries WHERE {where}", *args)), None)

    def space(self, namespace: pb.Namespace) -> int | None:
        space: int | None = self._value("SELECT id FROM spaces WHERE digest = ?", digest(namespace))
        return space

    def covering(self, space: int | None, key: bytes) -> Entry | None:
        """The smallest entry that covers the key."""
        smallest = "SELECT entry FROM keys WHERE space = ? AND key = ? ORDER BY size LIMIT 1"
        return self._entry(f"id = ({smallest})", space, key)

    def longest(self, chain: pb.Chain) -> tuple[int, Entry | None]:
        """How many leading keys are stored, and the entry that covers the last of them."""
        space, keys = self.space(chain.namespace), chain.keys
        # What is stored is closed under prefixes, so bisection finds its end.
        stored = "SELECT 1 FROM keys WHERE space = ? AND key = ? LIMIT 1"
        count = bisect.bisect(keys, False, key=lambda key: not self._value(stored, space, key))
        return count, self.covering(space, keys[count - 1]) if count else None


class Tree(Finder):
    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        try:
            self._open(path)
        except BaseException:
            self.db.close()
            raise

    def _open(self, path: Path | str) -> None:
        version = self._value("PRAGMA user_version")
        if version > FORMAT:
            raise PoolError(f"{path} has format {version}; this kvhome reads up to {FORMAT}")
        # A power cut may lose the last commits, or a blob's bytes: either is only a miss.
        self.db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if version == 0:
            self.db.executescript(_SCHEMA)
        self._tick: int = self._value("SELECT max(used) FROM entries") or 0
        count, size = self.db.execute("SELECT count(*), sum(size) FROM entries").fetchone()
        self.totals = Totals(count, size or 0, self._value("SELECT count(*) FROM keys"))

    def add_space(self, namespace: pb.Namespace) -> int:
        row = (namespace.engine, namespace.tenant, namespace.adapter, namespace.model)
        sql = "INSERT OR IGNORE INTO spaces VALUES (NULL, ?, ?, ?, ?, ?, 0, 0)"
        self.db.execute(sql, (digest(namespace), *row))
        return self.space(namespace) or 0

    def get(self, entry_id: int | None) -> Entry | None:
        return self._entry("id = ?", entry_id)

    def named(self, name: str) -> Entry | None:
        return self._entry("name = ?", name)

    def path(self, entry: Entry, past_depth: int) -> list[Entry]:
        """The entries that lead to this one and end past a depth, head first."""
        return self._entries(
            """WITH RECURSIVE path AS (SELECT * FROM entries WHERE id = ? UNION ALL
               SELECT e.* FROM entries e JOIN path ON e.id = path.parent WHERE e.depth > ?)
               SELECT * FROM path ORDER BY depth""",
            entry.id,
            past_depth,
        )

    def subtree(self, entry: Entry) -> list[Entry]:
        """A page of the entry and all that hang from it, tails first."""
        page: list[Entry] = []
        stack = [(entry, 0)]  # With the last child that has been visited.
        while stack and len(page) < PAGE:
            parent, visited = stack.pop()
            if child := self._entry(
                "parent = ? AND id > ? ORDER BY id LIMIT 1", parent.id, visited
            ):
                stack += [(parent, child.id), (child, 0)]
            else:
                page.append(parent)
        return page

    def in_space(self, space: int | None) -> list[Entry]:
        """A page of its entries, tails first."""
        sql = "SELECT * FROM entries WHERE space = ? ORDER BY depth DESC LIMIT ?"
        return self._entries(sql, space, PAGE)

    def entries_after(self, entry_id: int, count: int) -> list[Entry]:
        sql = "SELECT * FROM entries WHERE id > ? ORDER BY id LIMIT ?"
        return self._entries(sql, entry_id, count)

    def usage_after(self, space: int) -> pb.UsageResponse:
        reply = pb.UsageResponse()
        sql = "SELECT * FROM spaces WHERE id > ? ORDER BY id LIMIT ?"
        for row in self.db.execute(sql, (space, PAGE)):
            space, _, engine, tenant, adapter, model, entries, size = row
            namespace = pb.Namespace(engine=engine, tenant=tenant, adapter=adapter, model=model)
            reply.namespaces.add(namespace=namespace, entries=entries, size_bytes=size)
        reply.cursor = str(space) if len(reply.namespaces) == PAGE else ""
        return reply

    def snapshots_ending_at(self, space: int, keys: Sequence[bytes]) -> list[Entry]:
        sql = "SELECT * FROM entries WHERE snapshot AND space = ? AND last_key = ?"
        return [entry for key in keys for entry in self._entries(sql, space, key)]

    def oldest_leaf(self, spared: set[int]) -> Entry | None:
        rows = self.db.execute("SELECT * FROM entries WHERE children = 0 ORDER BY used")
        return next((Entry(*row) for row in rows if row[0] not in spared), None)

    def touch(self, entry: Entry) -> None:
        self._tick += 1
        self.db.execute("UPDATE entries SET used = ? WHERE id = ?", (self._tick, entry.id))

    def add(
        self,
        space: int,
        parent: Entry | None,
        keys: Sequence[bytes],
        blob: pb.Blob,
        tokens: int,
        *,
        snapshot: bool,
    ) -> Entry:
        self._tick += 1
        entry = Entry(
            id=0,
            parent=parent.id if parent else None,
            name=blob.name,
            size=blob.size_bytes,
            checksum=blob.checksum,
            snapshot=snapshot,
            depth=len(keys) + (parent.depth if parent else 0),
            tokens=tokens + (parent.tokens if parent else 0),
            chain_size=blob.size_bytes + (parent.chain_size if parent else 0),
            used=self._tick,
            children=0,
            last_key=keys[-1],
            space=space,
        )
        added = self.db.execute(f"INSERT INTO entries VALUES (NULL{', ?' * 12})", entry[1:])
        entry = entry._replace(id=added.lastrowid or 0)
        rows = ((space, key, entry.size, entry.id, at) for at, key in enumerate(keys))
        self.db.executemany("INSERT INTO keys VALUES (?, ?, ?, ?, ?)", rows)
        self.db.execute("UPDATE entries SET children = children + 1 WHERE id = ?", (entry.parent,))
        self._count(space, 1, entry.size, len(keys))
        return entry

    def drop_leaf(self, entry: Entry) -> None:
        """The parent inherits the leaf's tags and its time of last use."""
        run = self.db.execute
        run("DELETE FROM entries WHERE id = ?", (entry.id,))
        keys = run("DELETE FROM keys WHERE entry = ?", (entry.id,)).rowcount
        if entry.parent is None:
            run("DELETE FROM tags WHERE entry = ?", (entry.id,))
            if not self._entry("space = ? LIMIT 1", entry.space):
                run("DELETE FROM spaces WHERE id = ?", (entry.space,))
        else:
            run("UPDATE tags SET entry = ? WHERE entry = ?", (entry.parent, entry.id))
            run(
                "UPDATE entries SET children = children - 1, used = max(used, ?) WHERE id = ?",
                (entry.used, entry.parent),
            )
        self._count(entry.space, -1, -entry.size, -keys)

    def _count(self, space: int, entries: int, size: int, keys: int) -> None:
        sql = "UPDATE spaces SET entries = entries + ?, size = size + ? WHERE id = ?"
        self.db.execute(sql, (entries, size, space))
        old = self.totals
        self.totals = Totals(old.entries + entries, old.size + size, old.keys + keys)

    def tagged(self, tag: str, space: int | None) -> Entry | None:
        return self._entry("id = (SELECT entry FROM tags WHERE tag = ? AND space = ?)", tag, space)

    def snapshot_keys(self, tag: str, space: int | None) -> list[bytes]:
        entry = self.tagged(tag, space)
        if not (entry and entry.snapshot):
            return []
        rows = self.db.execute("SELECT key FROM keys WHERE entry = ? ORDER BY position", [entry.id])
        return [key for (key,) in rows]

    def retag(self, tag: str, entry: Entry) -> Entry | None:
        """Points the tag at the entry, and returns what it pointed at before."""
        before = self.tagged(tag, entry.space)
        row = (tag, entry.space, entry.id)
        newest = self.db.execute("REPLACE INTO tags VALUES (NULL, ?, ?, ?)", row).lastrowid or 0
        self.db.execute("DELETE FROM tags WHERE id <= ?", (newest - MAX_TAGS,))
        return before

    def is_tagged(self, entry: Entry) -> bool:
        return bool(self._value("SELECT 1 FROM tags WHERE entry = ?", entry.id))

    def locate(self, tag: str) -> list[pb.Location]:
        rows = self.db.execute(
            """SELECT engine, tokens, chain_size FROM tags
               JOIN entries ON entries.id = entry JOIN spaces ON spaces.id = tags.space
               WHERE tag = ? ORDER BY tags.id DESC LIMIT 64""",
            (tag,),
        )
        return [pb.Location(engine=e, tokens=t, size_bytes=s) for e, t, s in rows]
