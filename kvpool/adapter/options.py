"""An adapter's settings: the "kvhome" object in the engine's extra configuration."""

import os
from collections.abc import Mapping
from typing import Annotated

import msgspec

from kvpool.errors import PoolError

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=600)]


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pool: str = ""
    weights_id: str = ""
    """Stands for the weights in the namespace, in place of a digest of their files."""
    lookup_deadline_s: _Seconds = 1.0
    load_deadline_s: _Seconds = 10.0
    save_deadline_s: _Seconds = 30.0
    pending_save_bytes: Annotated[int, msgspec.Meta(gt=0)] | None = None


def read_options(extra_config: Mapping[str, object]) -> Options:
    try:
        options = msgspec.convert(extra_config.get("kvhome", {}), Options, strict=False)
    except msgspec.ValidationError as error:
        raise PoolError(f'the "kvhome" settings are wrong: {error}') from None
    if not (pool := options.pool or os.environ.get("KVHOME_POOL")):
        raise PoolError('name the pool: add "kvhome": {"pool": "HOST:PORT"}, or set KVHOME_POOL')
    return msgspec.structs.replace(options, pool=pool)
