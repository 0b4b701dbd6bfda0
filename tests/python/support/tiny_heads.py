"""The tiny models with a random MTP head, saved as their publishers do, and the head's logits."""

import copy
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from support.tiny_models import _randomise, tiny_model
from support.tiny_variants import VARIANTS

_QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
_QWEN |= {"post_norm": "norm", "mtp_block": "layers.0"}


@dataclass(frozen=True)
class TinyHead:
    folder: Path
    tokens: list[int]
    seeds: np.ndarray  # the model's, at each token
    logits: np.ndarray  # the head's, from each token but the first and the seed before it


@cache
def tiny_head(name):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    tiny = tiny_model(name)
    auto = transformers.AutoModelForCausalLM
    if VARIANTS[name].with_vision:
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(tiny.folder, dtype=torch.float32, experts_implementation="eager")
    tokens = torch.tensor([tiny.tokens])
    with torch.no_grad():
        torch.manual_seed(1)
        run = _with_streams if name.startswith("v4") else _with_mtp_module
        tensors, seeds, logits = run(model.eval(), tokens, VARIANTS[name].gains)
    folder = Path(shutil.copytree(tiny.folder, tiny.folder.with_name(f"{name}-mtp")))
    tensors = {key: value.contiguous().clone() for key, value in tensors.items()}
    file = folder / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items()} | tensors, file)
    return TinyHead(folder, tiny.tokens, seeds[0].flatten(1).numpy(), logits[0].numpy())


def _with_mtp_module(model, tokens, gains):
    """transformers' own."""
    import torch
    from transformers.modeling_layers import MtpLayer, MtpModel

    main, decoder = copy.copy(model), model.get_decoder()
    config = copy.deepcopy(model.config.get_text_config())
    layers = config.num_hidden_layers
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ())  # MiMo and Step
    kinds = {
        "layer_types": "sliding_attention" * slides,
        "mlp_layer_types": "sparse",
        "indexer_types": "full",
    }
    for key, kind in kinds.items():
        if listed := getattr(config, key, None):
            attends = next((k for k in listed if "linear" not in k), None)
            setattr(config, key, [kind or attends] * layers)
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = 0
    main.config = copy.copy(model.config)
    main.config.get_mtp_config = lambda: config
    head = MtpModel(main, 1).eval()
    # It would take a delta net's gated norm for the model's, and a pair for a layer's result.
    own = model.config.get_text_config()
    like = (own, own.layer_types.index("sliding_attention")) if slides else (config, 0)
    layer = MtpLayer(like[0], type(decoder.layers[0]), type(decoder.norm), like[1]).eval()
    layer.mtp_block.register_forward_hook(lambda _, __, y: y[0] if isinstance(y, tuple) else y)
    head.layers[0], head.layers.config = layer, config
    _randomise(head.layers, gains)
    before_norm = []
    decoder.norm.register_forward_pre_hook(lambda _, given: before_norm.append(given[0]))
    seeds = decoder(tokens).last_hidden_state
    seeds = before_norm[0] if slides else seeds
    positions = torch.arange(tokens.shape[1] - 1)[None]
    hidden = head.forward_layer(0, seeds[:, :-1], positions, None, input_ids=tokens[:, 1:])
    tensors = {}
    for key, value in head.layers[0].state_dict().items():
        module, _, rest = key.partition(".")
        if "qwen" in config.model_type:
            tensors[f"mtp.{_QWEN[module]}.{rest}"] = value
        else:
            own = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(module, f"{module}.")
            tensors[f"model.layers.{layers}.{own}{rest}"] = value
    return tensors, seeds, model.lm_head(hidden)


def _with_streams(model, tokens, gains):
    """transformers has no head for DeepSeek V4, so its one-layer model runs on the projections."""
    import torch

    config, width = copy.deepcopy(model.config), model.config.hidden_size
    config.num_hidden_layers = 1
    config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
    head = type(model.model)(config).eval()
    for part in "eh":
        head.add_module(f"{part}norm", type(head.norm)(width, eps=config.rms_norm_eps))
        head.add_module(f"{part}_proj", torch.nn.Linear(width, width, bias=False))
    _randomise(head, gains)
    seen = []
    model.model.hc_head.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(tokens)
    embedded = model.model.embed_tokens(tokens[:, 1:])
    start = head.e_proj(head.enorm(embedded))[:, :, None] + head.h_proj(head.hnorm(seen[0][:, :-1]))
    head.layers[0].register_forward_pre_hook(lambda _, given: (start, *given[1:]))
    logits = model.lm_head(head(tokens[:, 1:], use_cache=False).last_hidden_state)
    tensors = {
        "mtp.0." + key.removeprefix("layers.0.").replace("hc_head.hc_", "hc_head_"): value
        for key, value in head.state_dict().items()
        if "embed_tokens" not in key
    }
    return tensors, seen[0], logits
