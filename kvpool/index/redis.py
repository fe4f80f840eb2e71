"""The index that replicas share. Each call is one Lua script, so it is atomic in Redis."""

import itertools
import logging
import secrets
from collections.abc import Sequence
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvpool.errors import GrantGone, IndexDown, InvalidRequest, PoolError, TooManyGrants, WrongIndex
from kvpool.index import MAX_GARBAGE, MAX_GRANTS, MAX_KEYS, MAX_TAGS, MAX_TTL_S, PAGE, digest
from kvpool.stores import size_of
from kvpool.types import PoolStats
from kvpool.v1 import pool_pb2 as pb

log = logging.getLogger(__name__)

PREFIX = "kvhome:{pool}:v1:"
KEYS = [
    PREFIX + name
    for name in (
        "meta",  # Hash of totals and counters.
        "entries",  # Hash: blob's name -> row.
        "cover",  # Lexical set: space, key, size, name.
        "endings",  # Lexical set: space, a snapshot's last key, name.
        "keys-of",  # Hash: name -> the keys that it covers.
        "children",  # Lexical set: parent/child.
        "leaves",  # Names by last use.
        "spaces",  # Hash: digest -> namespace and its totals.
        "tags",  # Hash: tag -> places.
        "tagged",  # Lexical set: name/:tag.
        "tag-ages",  # Tags by last write.
        "grants",  # Hash: ID -> grant.
        "grant-keys",  # Hash: ID -> the keys that a reservation will cover.
        "expiry",  # Grants by their end.
        "pins",  # Hash: name -> grants that rely on it.
        "reserved",  # Set of names.
        "garbage",  # Set of names.
        "store",  # Which store the running replicas use. Expires.
    )
]
CLAIM_MS = 4000
TIMEOUT_S = 3

_REFUSALS = {"invalid": InvalidRequest, "gone": GrantGone, "busy": TooManyGrants}
_SCRIPT = "".join(
    resources.files("kvpool.index").joinpath(name).read_text()
    for name in ("tree.lua", "policy.lua")
)
_LENGTHS = [bytes([length]) for length in range(65)]


class RedisIndex:
    threads = 8
    lookup_waits = True

    def __init__(self, url: str, budget_bytes: int, store_id: str) -> None:
        """Raises PoolError for a malformed URL. Connects at the first call."""
        self._redis, self._address = _client(url.strip())
        self._script = self._redis.register_script(_SCRIPT)
        self._budget = budget_bytes
        self._store_id = store_id
        limits = [budget_bytes, MAX_KEYS, MAX_TAGS, MAX_GARBAGE, MAX_GRANTS, PAGE]
        self._limits = msgspec.msgpack.encode(limits)

    def lookup(self, request: pb.LookupRequest) -> pb.LookupResponse:
        return pb.LookupResponse(match=_match(self._run("lookup", request.chain)))

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseResponse:
        terms, chain, keys = _terms(request.ttl_ms), request.chain, []
        if request.tag:
            rows = self._run("snapshot_keys", space=_space(chain.namespace), tag=request.tag)
            keys = [bytes(row) for row in rows]
            chain = pb.Chain(namespace=chain.namespace, keys=keys)
        found = self._run("lease", chain, skip_keys=request.skip_keys, **terms)
        if "names" not in found:
            return pb.LeaseResponse(match=_match(found))
        grant = pb.Grant(id=terms["id"], blobs=map(_blob, found["names"], found["checksums"]))
        return pb.LeaseResponse(match=_match(found), grant=grant, keys=keys)

    def reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse:
        terms, space = _terms(request.ttl_ms), request.chain.namespace
        found = self._run(
            "reserve",
            request.chain,
            namespace=[space.engine, space.tenant, space.adapter, space.model],
            sizes=[part.size_bytes for part in request.parts],
            tokens=[part.tokens for part in request.parts],
            snapshot=request.snapshot,
            tag=request.tag,
            stem=secrets.token_hex(14),
            **terms,
        )
        if "names" not in found:
            return pb.ReserveResponse(stored_keys=found["stored"])
        grant = pb.Grant(id=terms["id"], blobs=map(_blob, found["names"]))
        return pb.ReserveResponse(stored_keys=found["stored"], grant=grant)

    def commit(self, request: pb.CommitRequest) -> pb.CommitResponse:
        self._run("commit", id=request.grant_id, checksums=[c.hex() for c in request.checksums])
        return pb.CommitResponse()

    def release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        self._run("release", id=request.grant_id, loaded_bytes=request.loaded_bytes)
        return pb.ReleaseResponse()

    def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse:
        if request.HasField("namespace"):
            (dropped,) = self._run("remove", space=_space(request.namespace))
        else:
            (dropped,) = self._run("remove", name=request.damaged_blob)
        return pb.RemoveResponse(entries=dropped)

    def locate(self, request: pb.LocateRequest) -> pb.LocateResponse:
        rows = self._run("locate", tag=request.tag)
        found = [pb.Location(engine=e, tokens=t, size_bytes=s) for e, t, s in rows]
        return pb.LocateResponse(locations=found)

    def stats(self, request: pb.StatsRequest) -> pb.StatsResponse:
        names = PoolStats._fields
        totals: dict[str, Any] = dict(zip(names, self._run("stats", names=names), strict=True))
        totals["budget_bytes"] = self._budget
        return pb.StatsResponse(**totals)

    def usage(self, request: pb.UsageRequest) -> pb.UsageResponse:
        cursor, rows = self._run("usage", cursor=request.cursor or "0")
        reply = pb.UsageResponse(cursor=cursor.lstrip("0"))
        for (engine, tenant, adapter, model), entries, size in rows:
            namespace = pb.Namespace(engine=engine, tenant=tenant, adapter=adapter, model=model)
            reply.namespaces.add(namespace=namespace, entries=entries, size_bytes=size)
        return reply

    def blobs(self, cursor: str, count: int) -> tuple[list[pb.Blob], str]:
        cursor, rows = self._run("blobs", cursor=cursor or "0", count=count)
        return list(itertools.starmap(_blob, rows)), cursor.lstrip("0")

    def granted(self, grant_id: str, *, writing: bool) -> list[pb.Blob]:
        return [_blob(name) for name in self._run("granted", id=grant_id, writing=writing)]

    def tend(self) -> str:
        epoch = secrets.token_hex(8)
        return str(self._run("tend", store=self._store_id, claim_ms=CLAIM_MS, epoch=epoch)[0])

    def garbage(self) -> list[str]:
        return list(self._run("garbage"))

    def collected(self, names: Sequence[str]) -> None:
        self._run("collected", names=names)

    def unknown(self, names: Sequence[str]) -> list[str]:
        return list(self._run("unknown", names=names))

    def close(self) -> None:
        self._redis.close()

    def _run(self, operation: str, chain: pb.Chain | None = None, **fields: Any) -> Any:
        packed = b""
        if chain is not None:
            fields["space"] = _space(chain.namespace)
            packed = b"".join([_LENGTHS[len(key)] + key for key in chain.keys])
        try:
            raw = self._call([self._limits, operation, msgspec.msgpack.encode(fields), packed])
            reply = msgspec.msgpack.decode(raw)
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise WrongIndex(f"Redis at {self._address} refuses us: {error}") from error
        except (redis.RedisError, ValueError) as error:
            kind = WrongIndex if "DB index" in str(error) else IndexDown
            raise kind(f"Redis at {self._address}: {error}") from error
        if isinstance(reply, dict) and "refused" in reply:
            if reply["refused"] == "store":
                raise WrongIndex(
                    f"a pool on Redis at {self._address} keeps its bytes in {reply['message']}, "
                    f"not in {self._store_id}: replicas need the same --store or --dir"
                )
            raise _REFUSALS[reply["refused"]](reply["message"])
        return reply

    def _call(self, arguments: list[Any]) -> Any:
        try:
            return self._script(KEYS, arguments)
        except redis.ResponseError as error:
            if "CORRUPT" not in str(error) and "WRONGTYPE" not in str(error):
                raise
            log.warning("the index in Redis at %s is corrupt: starting it anew", self._address)
            self._redis.unlink(*KEYS)
            raise IndexDown("the index was corrupt, and is now empty") from error


def _client(url: str) -> tuple[redis.Redis, str]:
    """Also returns where it is, without its password."""
    try:
        parts = urlsplit(url)
        database = parts.path.strip("/") or "0"
        if parts.scheme != "unix" and not (parts.hostname and database.isdigit()):
            raise ValueError
        client = redis.Redis.from_url(
            parts.scheme.replace("valkey", "redis") + url[len(parts.scheme) :],
            protocol=2,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=1,
            # A script that timed out may have run.
            retry=Retry(NoBackoff(), 0),
        )
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    except (ValueError, TypeError):
        raise PoolError("the Redis URL must look like redis://[:PASSWORD@]HOST:6379/0") from None
    return client, parts.netloc.rpartition("@")[2] or parts.path


def _terms(ttl_ms: int) -> dict[str, Any]:
    return {"id": secrets.token_hex(16), "ttl_ms": min(ttl_ms, MAX_TTL_S * 1000)}


def _space(namespace: pb.Namespace) -> str:
    return digest(namespace)[:16].hex()


def _blob(name: str, checksum: str = "") -> pb.Blob:
    return pb.Blob(name=name, size_bytes=size_of(name), checksum=bytes.fromhex(checksum))


def _match(found: dict[str, Any]) -> pb.Match:
    keys, tokens, size_bytes = found["match"]
    return pb.Match(keys=keys, tokens=tokens, size_bytes=size_bytes)
