"""The Triton kernels. `torch_ops/reference.py` defines what each of these functions does."""

from runtime.backends.gpu.kernels.activation import activate
from runtime.backends.gpu.kernels.attention.caches import compress, rotate, write_cache
from runtime.backends.gpu.kernels.attention.choice import choose
from runtime.backends.gpu.kernels.attention.dense import attend
from runtime.backends.gpu.kernels.attention.heads import place_heads
from runtime.backends.gpu.kernels.attention.latent import attend_expanded, expand_latents
from runtime.backends.gpu.kernels.attention.sparse import attend_listed, index_scores
from runtime.backends.gpu.kernels.gemm import gemm, unpack
from runtime.backends.gpu.kernels.gemv import gemv
from runtime.backends.gpu.kernels.mailbox import (
    collect,
    fetch_experts,
    gather_experts,
    post,
    post_guesses,
)
from runtime.backends.gpu.kernels.packed_gemm import packed_gemm
from runtime.backends.gpu.kernels.recurrent.convolution import convolve
from runtime.backends.gpu.kernels.recurrent.delta_net import delta_net
from runtime.backends.gpu.kernels.recurrent.state_space import state_space
from runtime.backends.gpu.kernels.routing import list_choices, route
from runtime.backends.gpu.kernels.rows import combine, embed
from runtime.backends.gpu.kernels.streams import hyper_weights, mix_streams

__all__ = [
    "activate",
    "attend",
    "attend_expanded",
    "attend_listed",
    "choose",
    "collect",
    "combine",
    "compress",
    "convolve",
    "delta_net",
    "embed",
    "expand_latents",
    "fetch_experts",
    "gather_experts",
    "gemm",
    "gemv",
    "hyper_weights",
    "index_scores",
    "list_choices",
    "mix_streams",
    "packed_gemm",
    "place_heads",
    "post",
    "post_guesses",
    "rotate",
    "route",
    "state_space",
    "unpack",
    "write_cache",
]
