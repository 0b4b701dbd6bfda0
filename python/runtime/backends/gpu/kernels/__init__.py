"""The Triton kernels. `torch_ops/reference.py` defines what each of these functions does."""

from runtime.backends.gpu.kernels.attention import attend
from runtime.backends.gpu.kernels.gemm import gemm, unpack
from runtime.backends.gpu.kernels.gemv import gemv
from runtime.backends.gpu.kernels.heads import place_heads
from runtime.backends.gpu.kernels.mailbox import collect, post
from runtime.backends.gpu.kernels.packed_gemm import packed_gemm
from runtime.backends.gpu.kernels.routing import list_choices, route
from runtime.backends.gpu.kernels.rows import combine, embed
from runtime.backends.gpu.kernels.streams import hyper_weights

__all__ = [
    "attend",
    "collect",
    "combine",
    "embed",
    "gemm",
    "gemv",
    "hyper_weights",
    "list_choices",
    "packed_gemm",
    "place_heads",
    "post",
    "route",
    "unpack",
]
