"""Identifies weights by their content: neither a name nor a path says what is in the files."""

import hashlib
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvpool.errors import PoolError

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_HUB_BLOB = re.compile(r"models--[^/]+/blobs/([0-9a-f]{64})$")


def weight_files(model: str, revision: str | None = None, cache: str | None = None) -> list[Path]:
    """`model` is a file, a directory, or the name of a model in the local Hugging Face cache."""
    root = Path(model).expanduser()
    if root.is_file():
        return [root]
    if not root.is_dir():
        from huggingface_hub import snapshot_download

        try:
            found = snapshot_download(
                model, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            raise PoolError(f"{model} is neither a local path nor in the model cache") from None
        root = Path(found)
    if files := sorted(file for pattern in _WEIGHTS for file in root.glob(pattern)):
        return files
    raise PoolError(f"{root} holds no weight files")


def lora_files(path: str) -> list[Path]:
    files = weight_files(path)
    return [*files, files[0].with_name("adapter_config.json")]


def digest(files: list[Path]) -> str:
    try:
        with ThreadPoolExecutor(8) as threads:
            return hashlib.sha256(" ".join(threads.map(_sha256, files)).encode()).hexdigest()
    except OSError as error:
        raise PoolError(f"cannot read {error.filename}: {error.strerror}") from error


def identify(model: str, revision: str | None = None, cache: str | None = None) -> str:
    try:
        return digest(weight_files(model, revision, cache))
    except PoolError as error:
        raise PoolError(f'{error}; name the weights yourself with "weights_id"') from None


def model_settings(config: Mapping[str, object]) -> dict[str, object]:
    """A Hugging Face configuration, without what only says where it was read from."""
    return {
        name: model_settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("_name_or_path", "name_or_path", "transformers_version", "_commit_hash")
    }


def fingerprint(engine: str, facts: Mapping[str, object]) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return f"{engine}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _sha256(file: Path) -> str:
    # The hub's cache names a large file by its SHA-256, which saves reading it.
    if named := _HUB_BLOB.search(file.resolve().as_posix()):
        return named[1]
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
