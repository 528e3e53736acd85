"""Runs one step of plain decoding in transformers and PyTorch, as a baseline for timings."""

import importlib
from collections.abc import Callable
from typing import Any

from meridian_jax.models import ModelConfig


def random_qwen3(config: ModelConfig, dtype: str, *, on_gpu: bool) -> Any:
    """Returns a transformers model with random weights, of the shapes in `config`."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    shapes = transformers.Qwen3Config(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        tie_word_embeddings=config.tied_embeddings,
    )
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(shapes, dtype=getattr(torch, dtype))
    return model.eval()


def transformers_step(
    config: ModelConfig, dtype: str, context: int, *, on_gpu: bool
) -> Callable[[], Any]:
    """Returns a function that runs one forward pass of a random Qwen3, and waits for its argmax.

    It is the model as `generate` runs it by default: not compiled, with a dynamic KV cache. It is
    spared `generate`'s sampling and bookkeeping.
    """
    torch, model = importlib.import_module("torch"), random_qwen3(config, dtype, on_gpu=on_gpu)
    prompt = torch.zeros((1, context), dtype=torch.long, device=model.device)
    with torch.inference_mode():
        cache = model(prompt, logits_to_keep=1).past_key_values

    def run() -> int:
        with torch.inference_mode():
            logits = model(prompt[:, :1], past_key_values=cache).logits
            cache.crop(-1)
            return int(logits.argmax())

    return run
