"""config.json's `quantization_config`: which variants load, and how their tensors are joined."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from runtime.checkpoint.checkpoint import blaming
from runtime.checkpoint.json_files import read_json
from runtime.checkpoint.layer import Tensors
from runtime.checkpoint.quantized import groupwise
from runtime.checkpoint.quantized.eight_bit import ROW_FORMAT_OF, SMOOTHING_VERSION, scaled_bytes
from runtime.checkpoint.quantized.mxfp4 import join_mxfp4, packed_mxfp4
from runtime.checkpoint.quantized.nvfp4 import join_nvfp4
from runtime.checkpoint.quantized.parts import take
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.graph.weight import FLOAT_TYPES, PART_BYTES, Weight

PART_TYPES = (*FLOAT_TYPES, *PART_BYTES)
MODELOPT_FILE = "hf_quant_config.json"  # where older folders of NVIDIA's have their settings

# Replaces the parts of each quantized matrix by one weight. Other modules are left as they are.
Joiner = Callable[[Tensors], Tensors]
Tile = tuple[int, int]

# Activations are scaled as they come, token by token, in place of these.
_STATIC_SCALES = (
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    "activation_scale",
    ".qscale_act",
)
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)

_MODELOPT_ALGORITHMS = {
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
}


def joiner(config: Settings, folder: Path | None = None) -> Joiner | None:
    """None for a folder of floats."""
    if "quantization_config" in config:
        settings = config.section("quantization_config")
    elif folder and (path := folder / MODELOPT_FILE).exists():
        with blaming(path):
            settings = Settings(read_json(path)).section("quantization")
    else:
        return None
    method = settings.text(
        "quant_method", "modelopt" if "quant_algo" in settings else "an unnamed method"
    )
    if method not in _METHODS:
        raise ModelError(
            f"safetensors quantized with {method} are not supported;"
            f" these are: {', '.join(_METHODS)}"
        )
    join = _METHODS[method](settings)

    def join_all(tensors: Tensors) -> Tensors:
        # NVFP4 is known by its tensors, and is found beside the modules of several methods.
        joined = join(
            join_nvfp4({n: w for n, w in tensors.items() if not n.endswith(_STATIC_SCALES)})
        )
        for name, weight in joined.items():
            if weight.type in PART_TYPES and weight.type not in FLOAT_TYPES:
                raise ModelError(f"tensor {name} of type {weight.type} has no place in {method}")
        return joined

    return join_all


def _unsupported(what: str) -> ModelError:
    return ModelError(f"{what} is not supported")


def _join_modules(tensors: Tensors, mark: str, join: Callable[[Tensors, str], Weight]) -> Tensors:
    for module in [name.removesuffix(mark) for name in tensors if name.endswith(mark)]:
        if f"{module}.weight" in tensors:
            raise ModelError(f"tensor {module}.weight is stored in two forms")
        tensors[f"{module}.weight"] = join(tensors, module)
    return tensors


def _join_bytes(tensors: Tensors, tile: Tile | None) -> Tensors:
    for name in [name for name, weight in tensors.items() if weight.type in ROW_FORMAT_OF]:
        if name in tensors:
            tensors[name] = scaled_bytes(tensors, name, tile)
    return tensors


def _grouping(method: str, settings: Settings) -> groupwise.Grouping:
    if (bits := settings.integer("bits", 4)) not in (2, 4):
        raise _unsupported(f"{bits}-bit {method}")
    size = settings.integer("group_size", 128, least=-1)
    return groupwise.Grouping(bits, size if size > 0 else None)


def _tile(settings: Settings, key: str, unit: int = 128) -> Tile | None:
    match settings.values.get(key):
        case None:
            return None
        case [int(rows), int(columns)] if (
            0 < rows < 2**31 and 0 < columns < 2**31 and columns % unit == 0
        ):
            return rows, columns
    raise _unsupported(f"an FP8 {key} whose width is not a multiple of {unit}")


def _awq(settings: Settings) -> Joiner:
    packing = settings.text("version", settings.text("format", "gemm")).lower()
    if not (join := {"gemm": groupwise.awq_gemm, "gemv": groupwise.awq_gemv}.get(packing)):
        raise _unsupported(f"the AWQ packing {packing}")
    grouping = _grouping("AWQ", settings)
    zero_points = settings.flag("zero_point", True)

    def join_module(tensors: Tensors, module: str) -> Weight:
        if zero_points and f"{module}.qzeros" not in tensors:
            raise ModelError(f"tensor {module}.qzeros is missing")
        return join(tensors, module, grouping)

    return partial(_join_modules, mark=".qweight", join=join_module)


def _gptq(settings: Settings) -> Joiner:
    version = settings.text("checkpoint_format", settings.text("format", "gptq")).lower()
    if version not in ("gptq", "gptq_v2"):
        raise _unsupported(f"the GPTQ format {version}")
    grouping = _grouping("GPTQ", settings)
    reorders = settings.flag("desc_act", False) and not settings.flag("static_groups", False)
    if reorders and grouping.size:
        raise _unsupported("GPTQ with act-order (desc_act)")

    def join_module(tensors: Tensors, module: str) -> Weight:
        # Older writers gave every module a bias of zeros, whether or not the model has one.
        bias = tensors.get(f"{module}.bias")
        if bias and bias.type in FLOAT_TYPES and not bias.floats().any():
            del tensors[f"{module}.bias"]
        return groupwise.gptq(tensors, module, grouping, zero_offset=int(version == "gptq"))

    return partial(_join_modules, mark=".qweight", join=join_module)


def _fp8(settings: Settings) -> Joiner:
    if (kind := settings.text("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise _unsupported(f"FP8 in {kind}")
    are_powers = settings.text("scale_fmt", "") == "ue8m0"
    tile = _tile(settings, "weight_block_size", 32 if are_powers else 128)

    def join(tensors: Tensors) -> Tensors:
        """DeepSeek V4 has its own name for the scales, and its experts are bytes of MXFP4."""
        for name, weight in list(tensors.items()):
            stem, usual = name.removesuffix("weight"), f"{name}_scale_inv"
            for own in (f"{stem}scale", f"{stem}qscale_weight"):  # the second is Mistral's
                if weight.type in ROW_FORMAT_OF and own in tensors:
                    tensors[usual] = tensors.pop(own)
            if weight.type == "U8" and f"{name}_scale" in tensors:  # as MiMo's are
                tensors[name] = packed_mxfp4(
                    weight, take(tensors, f"{name}_scale", ("F8_E8M0", "U8"))
                )
            if weight.type == "I8" and usual in tensors:
                tensors[name] = packed_mxfp4(weight, take(tensors, usual, ("F8_E8M0", "U8")))
        return _join_bytes(tensors, tile)

    return join


def _modelopt(settings: Settings) -> Joiner:
    """NVIDIA's. A mixed folder names an algorithm for each module."""
    layers = settings.section("quantized_layers")
    names = {layers.section(name).text("quant_algo") for name in layers.values}
    if unknown := (names | {settings.text("quant_algo")}) - _MODELOPT_ALGORITHMS:
        raise _unsupported(f"the ModelOpt algorithm {min(unknown)}")
    return partial(_join_bytes, tile=None)


def _compressed_tensors(settings: Settings) -> Joiner:
    if (name := settings.text("format")) not in _COMPRESSED_FORMATS:
        raise _unsupported(f"the compressed-tensors format {name}")
    if (name := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise _unsupported(f"the sparse format {name}")
    if settings.section("transform_config").values:
        raise _unsupported("compressed-tensors with rotations (transform_config)")
    if (version := settings.integer("smoothing_version", 1, least=1)) > SMOOTHING_VERSION:
        raise _unsupported(f"smoothing_version {version}")
    if settings.text("format") == "mxfp4-pack-quantized":
        return partial(_join_modules, mark=".weight_packed", join=_mxfp4_module)

    groups = settings.section("config_groups")
    schemes = [s for s in map(groups.section, groups.values) if "weights" in s]
    schemes = [scheme for scheme in schemes if not _is_nvfp4(scheme.section("weights"))]
    widths = set(map(_code_bits, schemes)) - {8}
    tiles = {_tile(s.section("weights"), "block_structure") for s in schemes} - {None}
    if len(widths) > 1 or len(tiles) > 1:
        raise _unsupported("a mix of 2- and 4-bit codes, or of FP8 block sizes,")
    join, tile = (
        partial(groupwise.pack_quantized, bits=min(widths, default=4)),
        next(iter(tiles), None),
    )
    return lambda tensors: _join_bytes(_join_modules(tensors, ".weight_packed", join), tile)


def _mxfp4_module(tensors: Tensors, module: str) -> Weight:
    codes = take(tensors, f"{module}.weight_packed", ("U8",))
    return packed_mxfp4(codes, take(tensors, f"{module}.weight_scale", ("U8", "F8_E8M0")))


def _is_nvfp4(weights: Settings) -> bool:
    kind = weights.text("type", "int"), weights.integer("num_bits", 8)
    return kind == ("float", 4) and weights.integer("group_size", 0) == 16


def _code_bits(scheme: Settings) -> int:
    weights = scheme.section("weights")
    bits, kind = weights.integer("num_bits", 8), weights.text("type", "int")
    if (kind, bits) not in (("int", 2), ("int", 4), ("int", 8), ("float", 8)):
        raise _unsupported(f"compressed-tensors with {bits}-bit {kind} weights")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise _unsupported("compressed-tensors with act-order by group")
    if (kind, bits) == ("int", 8) and "input_activations" not in scheme:
        raise _unsupported("compressed-tensors W8A16")
    if bits == 8 and not weights.flag("symmetric", True):
        raise _unsupported("compressed-tensors with asymmetric 8-bit weights")
    return bits


_METHODS: dict[str, Callable[[Settings], Joiner]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda settings: join_mxfp4,
}
