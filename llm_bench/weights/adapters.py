"""LoRA adapters: checks the user's against the model, or makes random ones from its config."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llm_bench.errors import Unsupported, UsageError

# Strong enough to change greedy output even under random weights, which are nearly zero.
GAIN = 3.0


@dataclass(frozen=True)
class Adapter:
    name: str
    path: Path
    rank: int


def attention_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Input and output width of each attention projection. Empty for a config that is not Llama-like."""
    try:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
    except KeyError:
        return {}
    head = config.get("head_dim") or hidden // heads
    shared = (config.get("num_key_value_heads") or heads) * head
    widths = {"q_proj": (hidden, heads * head), "k_proj": (hidden, shared), "v_proj": (hidden, shared)}
    return widths | {"o_proj": (heads * head, hidden)}


def generate(config: Mapping[str, Any], folder: Path, rank: int, seed: int) -> Adapter:
    from safetensors.numpy import save_file

    if not (shapes := attention_shapes(config)):
        raise Unsupported("adapters cannot be made from this model's config. Give your own in scenario.adapters.")
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module, (inputs, outputs) in shapes.items():
            stem = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            tensors[f"{stem}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs)).astype(np.float32)
            tensors[f"{stem}.lora_B.weight"] = rng.normal(0, GAIN * rank**-0.5, (outputs, rank)).astype(np.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(shapes), "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return Adapter(folder.name, folder, rank)


def inspect(config: Mapping[str, Any], path: str, name: str) -> Adapter:
    """An engine pads an adapter that is too small for its model without a word, so shapes are checked here."""
    from safetensors import SafetensorError, safe_open

    folder = Path(path).expanduser().resolve()
    try:
        rank = int(json.loads((folder / "adapter_config.json").read_text())["r"])
        with safe_open(folder / "adapter_model.safetensors", "np") as file:
            found = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UsageError(
            f"the adapter {path} needs a readable adapter_config.json and adapter_model.safetensors: {error}"
        ) from None
    shapes = attention_shapes(config)
    if "hidden_size" in config and "intermediate_size" in config:
        wide = (config["hidden_size"], config["intermediate_size"])
        shapes |= {"mlp.gate_proj": wide, "mlp.up_proj": wide, "mlp.down_proj": wide[::-1]}
    for key, shape in found.items():
        if parts := re.search(r"layers\.(\d+)\.(?:self_attn\.)?([\w.]+)\.lora_([AB])\.weight", key):
            layer, module, side = parts.groups()
            width = shape[1] if side == "A" else shape[0]
            if int(layer) >= config.get("num_hidden_layers", 1 << 30):
                raise UsageError(
                    f"the adapter {path} is for another model: it has layer {layer}, and the model does not"
                )
            if module in shapes and width != (wanted := shapes[module][side == "B"]):
                raise UsageError(f"the adapter {path} is for another model: {key} is {width} wide, not {wanted}")
    return Adapter(name, folder, rank)
