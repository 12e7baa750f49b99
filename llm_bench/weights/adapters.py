"""LoRA adapters: checks the user's against the model, or makes random ones from its config."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm_bench.errors import Unsupported, UsageError

# Strong enough to change greedy output even under random weights, which are nearly zero.
GAIN = 3.0
_TENSOR_NAME = re.compile(r"layers\.(?P<layer>\d+)\.(?:self_attn\.)?(?P<module>[\w.]+)\.lora_(?P<matrix>[AB])\.weight")


@dataclass(frozen=True)
class Adapter:
    name: str
    path: Path
    rank: int


class Widths(NamedTuple):
    """Of a linear layer."""

    inputs: int
    outputs: int


def attention_shapes(config: Mapping[str, Any]) -> dict[str, Widths]:
    """Input and output width of each attention projection. Empty for a config that is not Llama-like."""
    try:
        hidden = config["hidden_size"]
        query_heads = config["num_attention_heads"]
    except KeyError:
        return {}
    head_dim = config.get("head_dim") or hidden // query_heads
    key_value_heads = config.get("num_key_value_heads") or query_heads
    return {
        "q_proj": Widths(inputs=hidden, outputs=query_heads * head_dim),
        "k_proj": Widths(inputs=hidden, outputs=key_value_heads * head_dim),
        "v_proj": Widths(inputs=hidden, outputs=key_value_heads * head_dim),
        "o_proj": Widths(inputs=query_heads * head_dim, outputs=hidden),
    }


def _mlp_shapes(config: Mapping[str, Any]) -> dict[str, Widths]:
    try:
        hidden = config["hidden_size"]
        intermediate = config["intermediate_size"]
    except KeyError:
        return {}
    return {
        "mlp.gate_proj": Widths(inputs=hidden, outputs=intermediate),
        "mlp.up_proj": Widths(inputs=hidden, outputs=intermediate),
        "mlp.down_proj": Widths(inputs=intermediate, outputs=hidden),
    }


def generate(config: Mapping[str, Any], folder: Path, rank: int, seed: int) -> Adapter:
    from safetensors.numpy import save_file

    modules = attention_shapes(config)
    if not modules:
        raise Unsupported("adapters cannot be made from this model's config. Give your own in scenario.adapters.")
    rng = np.random.default_rng(seed)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for module, widths in modules.items():
            lora_a = rng.normal(scale=widths.inputs**-0.5, size=(rank, widths.inputs))
            lora_b = rng.normal(scale=GAIN * rank**-0.5, size=(widths.outputs, rank))
            stem = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            tensors[f"{stem}.lora_A.weight"] = lora_a.astype(np.float32)
            tensors[f"{stem}.lora_B.weight"] = lora_b.astype(np.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(modules), "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return Adapter(name=folder.name, path=folder, rank=rank)


def inspect(config: Mapping[str, Any], path: str, name: str) -> Adapter:
    """An engine pads an adapter that is too small for its model without a word, so shapes are checked here."""
    from safetensors import SafetensorError, safe_open

    folder = Path(path).expanduser().resolve()
    try:
        rank = int(json.loads((folder / "adapter_config.json").read_text())["r"])
        with safe_open(folder / "adapter_model.safetensors", "np") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UsageError(
            f"the adapter {path} needs a readable adapter_config.json and adapter_model.safetensors: {error}"
        ) from None
    misfit = _find_misfit(config, shapes)
    if misfit:
        raise UsageError(f"the adapter {path} is for another model: {misfit}")
    return Adapter(name=name, path=folder, rank=rank)


def _find_misfit(config: Mapping[str, Any], shapes: Mapping[str, list[int]]) -> str | None:
    """The first way in which an adapter's tensors do not fit the model. What the config does not say passes."""
    modules = attention_shapes(config) | _mlp_shapes(config)
    for key, shape in shapes.items():
        parts = _TENSOR_NAME.search(key)
        if parts is None:
            continue
        if "num_hidden_layers" in config and int(parts["layer"]) >= config["num_hidden_layers"]:
            return f"it has layer {parts['layer']}, and the model does not"
        widths = modules.get(parts["module"])
        if widths is None:
            continue
        # A has the shape (rank, inputs), and B has (outputs, rank).
        if parts["matrix"] == "A":
            found, wanted = shape[1], widths.inputs
        else:
            found, wanted = shape[0], widths.outputs
        if found != wanted:
            return f"{key} is {found} wide, not {wanted}"
    return None
