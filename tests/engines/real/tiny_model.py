"""Writes a small random Llama, whose heads two ranks can share, and two LoRA adapters for it."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

WIDTH, LAYERS, RANK = 256, 2, 8

root, tokenizer = Path(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[2])
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=WIDTH,
    intermediate_size=WIDTH,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=4096,
    initializer_range=0.1,  # Large, so that the text depends on every part of the KV.
)
LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(root / "model")
tokenizer.save_pretrained(root / "model")

for name in ("one", "two"):
    (root / name).mkdir()
    shapes = {"A": (RANK, WIDTH), "B": (WIDTH // 2, RANK)}
    tensors = {
        f"base_model.model.model.layers.{n}.self_attn.v_proj.lora_{half}.weight": torch.randn(shape)
        for n in range(LAYERS)
        for half, shape in shapes.items()
    }
    save_file(tensors, root / name / "adapter_model.safetensors")
    about = {"peft_type": "LORA", "r": RANK, "lora_alpha": 1, "target_modules": ["v_proj"]}
    (root / name / "adapter_config.json").write_text(json.dumps(about))
