"""Fetches SmolLM2-135M-Instruct (Hugging Face, Apache-2.0), and converts it to f16 GGUF."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from loadtest.llama import gguf_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_smollm(path: Path, repository: str = REPOSITORY) -> Path:
    wanted = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    source = Path(snapshot_download(repository, allow_patterns=wanted))
    config, tokenizer, chat = (json.loads((source / name).read_bytes()) for name in wanted[:3])
    ids = tokenizer["model"]["vocab"]
    vocabulary = gguf_file.Vocabulary(
        tokens=sorted(ids, key=ids.get),
        merges=tokenizer["model"]["merges"],
        special={token["content"] for token in tokenizer["added_tokens"]},
        chat_template=chat["chat_template"],
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    tensors = {}
    for name, tensor in _bfloat16_tensors(source / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Rotary pairs are a head's two halves there, and neighbours in llama.cpp.
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        target = str(names.get_name(name, try_suffixes=[".weight"]))
        tensors[target] = tensor.astype(np.float16) if tensor.ndim == 2 else tensor
    gguf_file.write(path, config, vocabulary, tensors)
    return path


def _bfloat16_tensors(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """NumPy has no bfloat16, so safetensors' own reader would need torch."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = np.fromfile(file, np.uint16)
    header.pop("__metadata__", None)
    for name, about in header.items():
        if about["dtype"] != "BF16":
            raise ValueError(f"{name} is {about['dtype']}, not BF16")
        start, end = (offset // 2 for offset in about["data_offsets"])
        wide = data[start:end].astype(np.uint32) << 16
        yield name, wide.view(np.float32).reshape(about["shape"])
