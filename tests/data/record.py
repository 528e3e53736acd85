"""Builds a tiny random checkpoint of each architecture, and records what transformers makes of it.

Needs PyTorch: `pip install torch transformers`, then `python tests/data/record.py`.
Weights are stored in bfloat16 and run in float32. `thinker/` is trained, and is not made here;
nor is `deepspec_cycles.json`, from DeepSpec's evaluator with a small DSpark drafter for it.
It also records one response of SmolLM2-135M-Instruct, which it downloads.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

PROMPT_TOKENS, NEW_TOKENS = 140, 16

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"rms_norm_eps": 1e-2}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True, "num_key_value_heads": 1}),
    "smollm3": ("smollm3", {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
}


def build(family, changes, folder):
    config = transformers.AutoConfig.for_model(family, **(SIZES | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():  # Biases and norms too, which start trivial.
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.25)
    shard_size = "20KB" if folder.name == "qwen2" else "1GB"
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)


def respell_as_transformers_4(path):
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    path.write_text(json.dumps(config, indent=2) + "\n")


@torch.no_grad()
def record(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = torch.randint(SIZES["vocab_size"], (1, PROMPT_TOKENS))
    text = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    np.savez(
        folder / "expected.npz",
        prompt_ids=prompt[0].numpy(),
        greedy_ids=text[0, PROMPT_TOKENS:].numpy(),
        logits=model(text).logits[0].numpy(),
    )


@torch.no_grad()
def record_real(name, prompt, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    text = model.generate(torch.tensor([ids]), max_new_tokens=48, do_sample=False)
    logprobs = model(text).logits[0, len(ids) - 1 : -1].log_softmax(-1).max(-1).values
    found = {"prompt_ids": ids, "greedy_ids": text[0, len(ids) :].tolist()}
    found["logprobs"] = [round(logprob, 5) for logprob in logprobs.tolist()]
    path.write_text(json.dumps({"model": name, "prompt": prompt, **found}) + "\n")


if __name__ == "__main__":
    record_real(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Write a Python function that adds two numbers.",
        Path(__file__).parent / "smollm2_135m.json",
    )
    torch.manual_seed(0)
    for name, (family, changes) in VARIANTS.items():
        folder = Path(__file__).parent / name
        build(family, changes, folder)
        if name in ("llama3", "qwen2"):
            respell_as_transformers_4(folder / "config.json")
        record(folder)
