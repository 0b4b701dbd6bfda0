"""The names and shapes of a synthetic model's tensors."""

from collections.abc import Iterator
from itertools import chain

from synthetic import deepseek41, everyday
from synthetic.shapes import (
    ATTENTION_PERIOD,
    DELTA_KEY_HEADS,
    DELTA_NETS,
    DELTA_TAPS,
    HEAD,
    KV_LORA,
    LATENT,
    OUTPUT_GROUPS,
    OUTPUT_RANK,
    PERIODS,
    ROPE,
    STREAMS,
    Shape,
    Tensor,
)


def delta_net_tensors(s: Shape) -> Iterator[Tensor]:
    channels = (2 * DELTA_KEY_HEADS + s.delta_heads) * HEAD
    yield "attn_qkv", (channels, s.hidden)
    yield "attn_gate", (s.delta_heads * HEAD, s.hidden)
    rates = {"ssm_ba": 2} if s.arch == "qwen3next" else {"ssm_beta": 1, "ssm_alpha": 1}
    yield from ((name, (n * s.delta_heads, s.hidden)) for name, n in rates.items())
    yield "ssm_conv1d", (channels, DELTA_TAPS)
    yield "ssm_norm", (HEAD,)
    yield "ssm_out", (s.hidden, s.delta_heads * HEAD)


def index_query_tensors(s: Shape) -> Iterator[Tensor]:
    yield "indexer.attn_q_b", (s.index_heads * HEAD, s.q_lora)
    yield "indexer.proj", (s.index_heads, s.hidden)


def stream_tensors(s: Shape, name: str, weights: int, scales: int) -> Iterator[Tensor]:
    yield f"{name}_fn", (weights, STREAMS * s.hidden)
    yield from ((f"{name}_base", (weights,)), (f"{name}_scale", (scales,)))


def compressed_attention_tensors(s: Shape, period: int) -> Iterator[Tensor]:
    yield from (("attn_q_a", (s.q_lora, s.hidden)), ("attn_q_a_norm", (s.q_lora,)))
    yield from (("attn_q_b", (s.heads * s.head, s.q_lora)), ("attn_sinks", (s.heads,)))
    yield from (("attn_kv", (s.head, s.hidden)), ("attn_kv_a_norm", (s.head,)))
    yield "attn_output_a", (OUTPUT_GROUPS * OUTPUT_RANK, s.heads * s.head // OUTPUT_GROUPS)
    yield "attn_output_b", (s.hidden, OUTPUT_GROUPS * OUTPUT_RANK)
    widths, runs = ({"attn": s.head, "indexer": HEAD}, 2) if period == 4 else ({"attn": s.head}, 1)
    for owner, width in widths.items() if period else ():
        for part in ("kv", "gate"):
            yield f"{owner}_compressor_{part}", (runs * width, s.hidden)
        yield f"{owner}_compressor_ape", (period, runs * width)
        yield f"{owner}_compressor_norm", (width,)
    if "indexer" in widths:
        yield from index_query_tensors(s)
    for branch in ("attn", "ffn"):
        yield from stream_tensors(s, f"hc_{branch}", (2 + STREAMS) * STREAMS, 3)


def attention_tensors(s: Shape) -> Iterator[Tensor]:
    if s.arch == "llama":
        yield from ((f"attn_{part}", (s.hidden, s.hidden)) for part in ("q", "k", "v", "output"))
        return
    if s.arch not in LATENT:
        yield "attn_q", (s.heads * s.head * (2 if s.arch in DELTA_NETS else 1), s.hidden)
        yield "attn_k", (s.kv_heads * s.head, s.hidden)
        yield "attn_v", (s.kv_heads * s.head, s.hidden)
        if s.arch == "gpt-oss":
            yield "attn_sinks", (s.heads,)
        else:
            yield from (("attn_q_norm", (s.head,)), ("attn_k_norm", (s.head,)))
    else:
        if s.q_lora:
            yield "attn_q_a", (s.q_lora, s.hidden)
            yield "attn_q_a_norm", (s.q_lora,)
            yield "attn_q_b", (s.heads * (s.nope + ROPE), s.q_lora)
        else:
            yield "attn_q", (s.heads * (s.nope + ROPE), s.hidden)
        yield "attn_kv_a_mqa", (KV_LORA + ROPE, s.hidden)
        yield "attn_kv_a_norm", (KV_LORA,)
        yield "attn_k_b", (s.heads, KV_LORA, s.nope)
        yield "attn_v_b", (s.heads, s.head, KV_LORA)
    if s.index_heads:
        yield from (*index_query_tensors(s), ("indexer.attn_k", (HEAD, s.hidden)))
        yield "indexer.k_norm", (HEAD,)
    yield "attn_output", (s.hidden, s.heads * s.head)


def mlp_tensors(s: Shape, width: int, suffix: str, *stack: int) -> Iterator[Tensor]:
    yield f"ffn_gate{suffix}", (*stack, width, s.hidden)
    yield f"ffn_up{suffix}", (*stack, width, s.hidden)
    yield f"ffn_down{suffix}", (*stack, s.hidden, width)


def tensors(s: Shape) -> Iterator[Tensor]:
    yield "token_embd.weight", (s.vocab, s.hidden)
    yield "output_norm.weight", (s.hidden,)
    if not s.tied:
        yield "output.weight", (s.vocab, s.hidden)
    if s.arch in everyday.MODELS:
        yield from everyday.own_tensors(s)
        return
    if is_v41 := s.arch == deepseek41.ARCH:
        yield deepseek41.table(s)
    if is_v4 := s.arch == "deepseek4":
        yield from (
            (f"{name}.weight", dims) for name, dims in stream_tensors(s, "output_hc", STREAMS, 1)
        )
    for i in range(s.layers + s.mtp):
        recurrent = s.arch in DELTA_NETS and i < s.layers and (i + 1) % ATTENTION_PERIOD > 0
        mixer = delta_net_tensors(s) if recurrent else attention_tensors(s)
        if is_v4:
            mixer = compressed_attention_tensors(
                s, PERIODS[i % 2] * (s.window_layers <= i < s.layers)
            )
        elif is_v41:
            mixer = chain(compressed_attention_tensors(s, 0), deepseek41.layer_tensors(s, i))
        norm = "post_attention_norm" if s.arch in ("gpt-oss", *DELTA_NETS) else "ffn_norm"
        layer = [("attn_norm", (s.hidden,)), *mixer, (norm, (s.hidden,))]
        if i == s.layers:
            layer += [(f"nextn.{x}norm", (s.hidden,)) for x in ("e", "h", "shared_head_")]
            layer += [("nextn.eh_proj", (s.hidden, 2 * s.hidden))]
        if i < s.dense_layers or not s.experts:
            layer += mlp_tensors(s, s.dense_ff, "")
        else:
            layer += [("ffn_gate_inp", (s.experts, s.hidden))]
            layer += mlp_tensors(s, s.expert_ff, "_exps", s.experts)
            if s.shared_experts:
                layer += mlp_tensors(s, s.expert_ff * s.shared_experts, "_shexp")
            if s.arch in DELTA_NETS:
                layer += [("ffn_gate_inp_shexp", (s.hidden,))]
            if is_v4 and i == 0:
                layer += [("ffn_gate_tid2eid", (s.vocab, s.experts_used))]
            elif s.sigmoid_router or is_v4 or is_v41:
                yield f"blk.{i}.exp_probs_b.bias", (s.experts,)
        yield from ((f"blk.{i}.{name}.weight", dims) for name, dims in layer)
        if s.arch == "glm-dsa":
            yield f"blk.{i}.indexer.k_norm.bias", (HEAD,)
        if recurrent:
            yield from ((f"blk.{i}.ssm_{x}", (s.delta_heads,)) for x in ("a", "dt.bias"))
        if s.arch == "gpt-oss":
            yield from ((f"blk.{i}.{name}.bias", dims[:-1]) for name, dims in layer if dims[1:])
