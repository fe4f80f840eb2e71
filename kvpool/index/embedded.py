"""The index of a single machine: entries in SQLite, grants in memory."""

import contextlib
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvpool.errors import GrantGone, InvalidRequest
from kvpool.index import MAX_GARBAGE, MAX_KEYS, PAGE
from kvpool.index.grants import Grant, Grants
from kvpool.index.tree import Entry, Finder, Tree
from kvpool.v1 import pool_pb2 as pb


def _match(keys: int, entry: Entry | None) -> pb.Match:
    if entry is None:
        return pb.Match()
    return pb.Match(keys=keys, tokens=entry.tokens, size_bytes=entry.chain_size)


class EmbeddedIndex:
    threads = 1
    lookup_waits = False

    def __init__(
        self, path: Path | str, budget_bytes: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._tree = Tree(path)
        self._finder = Finder(path)
        self._budget = budget_bytes
        self._grants = Grants(clock)
        self._counts: Counter[str] = Counter()
        self._garbage: dict[str, None] = {}
        self._dropped: list[str] = []
        """Garbage, once the open transaction commits."""
        with self._transaction():
            self._make_room(0, spared=set())

    def lookup(self, request: pb.LookupRequest) -> pb.LookupResponse:
        with self._finder.db as db:
            db.execute("BEGIN")  # So that all its queries see one state.
            return pb.LookupResponse(match=_match(*self._finder.longest(request.chain)))

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseResponse:
        chain, keys = request.chain, []
        if request.tag:
            keys = self._tree.snapshot_keys(request.tag, self._tree.space(chain.namespace))
            chain = pb.Chain(namespace=chain.namespace, keys=keys)
        count, last = self._tree.longest(chain)
        if last is None or count <= request.skip_keys:
            return pb.LeaseResponse(match=_match(count, last))
        with self._transaction():
            self._tree.touch(last)
        path = self._tree.path(last, last.depth - count + request.skip_keys)
        grant = self._grants.add(Grant([entry.blob for entry in path], last.id), request.ttl_ms)
        return pb.LeaseResponse(match=_match(count, last), grant=grant, keys=keys)

    def reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse:
        stored, last = (0, None) if request.snapshot else self._tree.longest(request.chain)
        if last and last.snapshot:
            raise InvalidRequest("blocks cannot extend a snapshot")
        first_offered = 0 if request.snapshot else len(request.chain.keys) - len(request.parts)
        # Blocks that would leave a gap behind them could never be found.
        missing = request.parts[stored - first_offered :] if stored >= first_offered else []
        with self._transaction():
            sizes = self._fit([part.size_bytes for part in missing], last)
            if last:
                self._tree.touch(last)
                if request.tag and not sizes:
                    self._tree.retag(request.tag, last)
        if not sizes:
            return pb.ReserveResponse(stored_keys=stored)
        blobs = [pb.Blob(name=f"{secrets.token_hex(16)}-{n}", size_bytes=n) for n in sizes]
        grant = Grant(blobs, last.id if last else None, request, stored)
        return pb.ReserveResponse(stored_keys=stored, grant=self._grants.add(grant, request.ttl_ms))

    def commit(self, request: pb.CommitRequest) -> pb.CommitResponse:
        grant = self._grants.get(request.grant_id, writing=True)
        if len(request.checksums) != len(grant.blobs):
            raise InvalidRequest(f"the reservation needs {len(grant.blobs)} checksums")
        parent = self._tree.get(grant.pinned)
        if grant.pinned is not None and parent is None:
            self._abandon(request.grant_id)
            raise GrantGone("the prefix that this reservation extends was removed")
        for blob, checksum in zip(grant.blobs, request.checksums, strict=True):
            blob.checksum = checksum
        assert grant.reservation
        with self._transaction():
            if grant.reservation.snapshot:
                self._add_snapshot(grant.reservation, grant.blobs[0])
            else:
                self._add_blocks(grant.reservation, grant, parent)
        self._grants.pop(request.grant_id)
        self._counts.update(saves=1, saved_bytes=grant.reserved_bytes)
        return pb.CommitResponse()

    def release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        grant = self._abandon(request.grant_id)
        if grant and request.loaded_bytes:
            leased = sum(blob.size_bytes for blob in grant.blobs)
            self._counts.update(loads=1, loaded_bytes=min(request.loaded_bytes, leased))
        return pb.ReleaseResponse()

    def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse:
        doomed: list[Entry] = []
        if request.HasField("namespace"):
            doomed = self._tree.in_space(self._tree.space(request.namespace))
        elif damaged := self._tree.named(request.damaged_blob):
            doomed = self._tree.subtree(damaged)
            self._counts["damaged"] += doomed[-1] == damaged
        with self._transaction():
            for entry in doomed:
                self._drop(entry)
        return pb.RemoveResponse(entries=len(doomed))

    def locate(self, request: pb.LocateRequest) -> pb.LocateResponse:
        return pb.LocateResponse(locations=self._tree.locate(request.tag))

    def stats(self, request: pb.StatsRequest) -> pb.StatsResponse:
        counts: dict[str, Any] = dict(self._counts)
        return pb.StatsResponse(
            entries=self._tree.totals.entries,
            used_bytes=self._tree.totals.size,
            reserved_bytes=self._grants.reserved_bytes,
            budget_bytes=self._budget,
            **counts,
        )

    def usage(self, request: pb.UsageRequest) -> pb.UsageResponse:
        return self._tree.usage_after(int(request.cursor or 0))

    def blobs(self, cursor: str, count: int) -> tuple[list[pb.Blob], str]:
        entries = self._tree.entries_after(int(cursor or 0), count)
        return [e.blob for e in entries], str(entries[-1].id) if len(entries) == count else ""

    def granted(self, grant_id: str, *, writing: bool) -> list[pb.Blob]:
        return self._grants.get(grant_id, writing=writing).blobs

    def tend(self) -> str:
        for grant_id in self._grants.expired():
            self._abandon(grant_id)
            self._counts["expired"] += 1
        return "embedded"

    def garbage(self) -> list[str]:
        return list(itertools.islice(self._garbage, PAGE))

    def collected(self, names: Sequence[str]) -> None:
        for name in names:
            self._garbage.pop(name, None)

    def unknown(self, names: Sequence[str]) -> list[str]:
        reserved = self._grants.reserved_names
        return [name for name in names if name not in reserved and not self._tree.named(name)]

    def close(self) -> None:
        self._finder.db.close()
        self._tree.db.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        totals, self._dropped = self._tree.totals, []
        try:
            with self._tree.db:
                yield
        except BaseException:
            self._tree.totals = totals
            raise
        self._discard(self._dropped)

    def _discard(self, names: list[str]) -> None:
        if len(self._garbage) < MAX_GARBAGE:
            self._garbage |= dict.fromkeys(names)

    def _abandon(self, grant_id: str) -> Grant | None:
        grant = self._grants.pop(grant_id)
        if grant and grant.reservation:
            self._discard([blob.name for blob in grant.blobs])
        return grant

    def _drop(self, leaf: Entry) -> None:
        self._tree.drop_leaf(leaf)
        self._dropped.append(leaf.name)

    def _fit(self, sizes: list[int], head: Entry | None) -> list[int]:
        """The leading sizes for which room could be made, without evicting their own head."""

        def within(room: int) -> list[int]:
            return sizes[: sum(total <= room for total in itertools.accumulate(sizes))]

        unreserved = self._budget - self._grants.reserved_bytes
        # Evict nothing for the sake of what could never fit.
        if wanted := sum(within(unreserved - (head.chain_size if head else 0))):
            self._make_room(wanted, spared={head.id} if head else set())
        return within(unreserved - self._tree.totals.size)

    def _make_room(self, size: int, spared: set[int]) -> None:
        spared |= self._grants.pinned()
        limit = self._budget - self._grants.reserved_bytes - size
        while self._tree.totals.size > limit or self._tree.totals.keys > MAX_KEYS:
            leaf = self._tree.oldest_leaf(spared)
            if leaf is None:
                return
            self._drop(leaf)
            self._counts["evictions"] += 1

    def _add_blocks(self, request: pb.ReserveRequest, grant: Grant, last: Entry | None) -> None:
        space, keys = self._tree.add_space(request.chain.namespace), request.chain.keys
        for position, blob in enumerate(grant.blobs, grant.first_key):
            if twin := self._tree.covering(space, keys[position]):
                if twin.snapshot:
                    raise InvalidRequest("blocks cannot extend a snapshot")
                # Another writer of the same prefix committed first.
                self._dropped.append(blob.name)
                last = twin
            else:
                tokens = request.parts[position - len(keys)].tokens
                last = self._tree.add(space, last, [keys[position]], blob, tokens, snapshot=False)
        if request.tag and last:
            self._tree.retag(request.tag, last)

    def _add_snapshot(self, request: pb.ReserveRequest, blob: pb.Blob) -> None:
        """Stores it, and drops the tag's older snapshot and untagged ones that it extends."""
        space, keys = self._tree.add_space(request.chain.namespace), request.chain.keys
        older = set(self._tree.snapshots_ending_at(space, keys))
        entry = self._tree.add(space, None, keys, blob, request.parts[0].tokens, snapshot=True)
        if request.tag and (before := self._tree.retag(request.tag, entry)) and before.snapshot:
            older.add(before)
        pinned = self._grants.pinned()
        for old in older:
            if not (old.children or old.id in pinned or self._tree.is_tagged(old)):
                self._drop(old)
