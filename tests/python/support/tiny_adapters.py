"""Random LoRA adapters of the tiny models, made and run by PEFT."""

import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from runtime.checkpoint.lora.adapter_files import read_adapter
from runtime.checkpoint.lora.adapters import with_adapters
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from support.tiny_models import steady_run, tiny_model

# Different ranks and targets, so that a stack of them needs every kind of padding.
KINDS = {
    "whole": {"r": 8, "lora_alpha": 16, "target_modules": None},
    "attention": {
        "r": 20,
        "lora_alpha": 6,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "embed_tokens"],
        "rank_pattern": {"layers.1.self_attn.v_proj": 3},
        "alpha_pattern": {r"layers\.[02]\..*q_proj": 2},
    },
}


@dataclass(frozen=True)
class TinyAdapter:
    folder: Path
    tokens: list[int]
    logits: np.ndarray  # [tokens, vocabulary], from PEFT in float32


def adapted(model, *paths):
    """The graph of a model with these adapters."""
    checkpoint = open_checkpoint(model)
    return build_graph(with_adapters(checkpoint, [read_adapter(p, checkpoint) for p in paths]))


def transformers_model(name):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        tiny_model(name).folder, dtype=torch.float32, experts_implementation="eager"
    ).eval()


@cache
def tiny_adapter(name, kind="whole"):
    import peft
    import torch

    base = transformers_model(name)
    options = KINDS[kind] | {"target_modules": KINDS[kind]["target_modules"] or _every_target(base)}
    folder = tiny_model(name).folder.with_name(f"{name}-{kind}")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
        torch.manual_seed(len(kind))
        for parameter, tensor in model.named_parameters():
            if "lora_" in parameter:
                gain = 0.2 if parameter.endswith(("B.default.weight", "B.default")) else 1.0
                tensor.normal_(
                    0, gain * (1 if "embedding_A" in parameter else tensor.shape[1] ** -0.5)
                )
        model.save_pretrained(folder)
        return TinyAdapter(folder, *steady_run(model))


def _every_target(model):
    """By full names: PEFT would extend short ones to the routed experts."""
    import torch

    kinds = torch.nn.Linear | torch.nn.Embedding
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    return [name for name in names if "kv_b_proj" not in name]
