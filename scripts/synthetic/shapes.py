"""The sizes of the real models that synthetic files stand in for."""

from dataclasses import dataclass, replace

Tensor = tuple[str, tuple[int, ...]]  # name, numpy-order shape


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    hidden: int
    heads: int
    vocab: int
    experts: int
    experts_used: int
    expert_ff: int
    dense_ff: int
    dense_layers: int = 0
    shared_experts: int = 0
    kv_heads: int = 1
    q_lora: int = 0
    sigmoid_router: bool = False
    tied: bool = False
    head: int = 128
    nope: int = 128
    index_heads: int = 0
    context: int = 32768
    window_layers: int = 0
    mtp: bool = False  # whether a head follows the layers

    @property
    def delta_heads(self) -> int:
        return 2 * self.heads


SHAPES = {
    # DeepSeek-V2-Lite, whole. ik_llama.cpp recognises it only with 27 layers.
    "v2-lite": Shape("deepseek2", 27, 2048, 16, 102400, 64, 6, 1408, 10944, 1, 2),
    # DeepSeek-V3/R1, 3 of its 61 layers and 32 of its 256 experts.
    "v3": Shape("deepseek2", 3, 7168, 128, 129280, 32, 8, 2048, 18432, 1, 1, 1, 1536, True),
    # GLM-5, 3 of its 78 layers and 32 of its 256 experts.
    "glm-5": replace(
        Shape("glm-dsa", 3, 6144, 64, 154880, 32, 8, 2048, 12288, 1, 1, 1, 2048, True),
        head=256,
        nope=192,
        index_heads=32,
        context=202752,
    ),
    # DeepSeek-V4-Flash, 4 of its 43 layers and 32 of its 256 experts. The first routes by table.
    "v4-flash": replace(
        Shape("deepseek4", 4, 4096, 64, 129280, 32, 6, 2048, 2048, 0, 1, 1, 1024),
        head=512,
        index_heads=64,
        context=1 << 20,
    ),
    # DeepSeek-V4.1-Flash, 4 of its 40 layers and 32 of its 384 experts, with one n-gram table.
    "v41-flash": replace(
        Shape("deepseek41", 4, 5120, 64, 129280, 32, 6, 2304, 2304, 0, 1, 1, 1280),
        head=512,
        index_heads=32,
        context=1 << 20,
    ),
    # Gemma 3 12B and Ministral 3 8B, 2 layers of each.
    "gemma3": Shape("gemma3", 2, 3840, 16, 262208, 0, 0, 0, 15360, kv_heads=8, tied=True, head=256),
    "mistral3": Shape("mistral3", 2, 4096, 32, 131072, 0, 0, 0, 14336, kv_heads=8),
    # A few layers and 32 experts of Gemma 4 26B-A4B, Mistral Small 4, Nemotron 3 Nano,
    # MiMo-V2-Flash and Step 3.5 Flash.
    "gemma4": Shape(
        "gemma4", 3, 2816, 16, 262144, 32, 8, 704, 2112, kv_heads=8, tied=True, head=256
    ),
    "mistral4": Shape("mistral4", 2, 4096, 32, 131072, 32, 4, 2048, 12288, 0, 1, 1, 1024, nope=64),
    "nemotron3": Shape("nemotron_h_moe", 5, 2688, 32, 131072, 32, 6, 1856, 1856, 0, 2, 2, 0, True),
    "mimo2": Shape("mimo2", 3, 4096, 64, 152576, 32, 8, 2048, 16384, 1, 0, 4, 0, True),
    "step3.5": Shape("step35", 3, 4096, 64, 128896, 32, 8, 1280, 11264, 1, 1, 8, 0, True),
    # Qwen3-30B-A3B, 8 of its 48 layers.
    "qwen3-moe": Shape("qwen3moe", 8, 2048, 32, 151936, 128, 8, 768, 6144, kv_heads=4),
    # gpt-oss-20b, 4 of its 24 layers.
    "gpt-oss": Shape("gpt-oss", 4, 2880, 64, 201088, 32, 4, 2880, 2880, kv_heads=8, head=64),
    # Qwen3-Next-80B-A3B, 4 of its 48 layers: three delta nets and one attention.
    "qwen3-next": Shape("qwen3next", 4, 2048, 16, 151936, 512, 10, 512, 5120, 0, 1, 2, head=256),
    # Qwen3.5-35B-A3B, 8 of its 40 layers.
    "qwen3.5-35b": Shape("qwen35moe", 8, 2048, 16, 248320, 256, 8, 512, 512, 0, 1, 2, head=256),
    # Qwen3.5-397B-A17B, whole.
    "qwen3.5": Shape("qwen35moe", 60, 4096, 32, 248320, 512, 10, 1024, 1024, 0, 1, 2, head=256),
    # SmolLM2-1.7B, whole.
    "smollm2": Shape("llama", 24, 2048, 32, 49152, 0, 0, 0, 8192, kv_heads=32, tied=True),
}
SHAPES["v3-whole"] = replace(SHAPES["v3"], layers=61, experts=256, dense_layers=3)
SHAPES["v4-flash-whole"] = replace(SHAPES["v4-flash"], layers=43, experts=256, window_layers=2)
KV_LORA, ROPE, HEAD = 512, 64, 128
LATENT = ("deepseek2", "glm-dsa")
COMPRESSED = ("deepseek4", "deepseek41")
STREAMS, OUTPUT_GROUPS, OUTPUT_RANK, PERIODS = 4, 8, 1024, (4, 128)  # DeepSeek V4's
DELTA_NETS = ("qwen3next", "qwen35moe")
DELTA_KEY_HEADS, DELTA_TAPS, ATTENTION_PERIOD = 16, 4, 4
