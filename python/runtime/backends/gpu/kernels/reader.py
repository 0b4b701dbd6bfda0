"""Decodes every packed form of cpp/quant/forms.h, steered by the form's fields at compile time."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from runtime.backends.common.slices import BLOCK
from runtime.backends.gpu.kernels.common import ceil_div
from runtime.backends.gpu.memory import Packed

# The numbers of that header's Coding, ScaleType, Minimum and Signs.
_F32, _F16, _BF16, _FP8, _INT8, _LINEAR, _LOOKUP, _GRID = map(constexpr, range(8))
_HALF_SCALE, _F32_SCALE, _E8M0_SCALE = map(constexpr, (1, 2, 3))
_OWN_MINIMUM = constexpr(1)
_EVEN_PARITY = constexpr(2)


def layout_of(weight: Packed) -> tuple[int, int, int]:
    """Bytes in a panel, its blocks, and the blocks of its first superblock that it lacks."""
    return weight.panel_bytes, ceil_div(weight.columns, BLOCK), weight.skipped // BLOCK


@triton.jit
def _plane(start: tensor, lane: tensor, TYPE: constexpr) -> tensor:
    return tl.load(start.to(tl.pointer_type(TYPE)) + lane)


@triton.jit
def _field(planes: tensor, lane: tensor, bit: tensor, BITS: constexpr) -> tensor:
    plane = planes + bit // 8 * 16
    value = tl.load(plane + lane).to(tl.uint32)
    if 8 % BITS != 0:
        value |= tl.load(plane + 16 + lane).to(tl.uint32) << 8
    return (value >> (bit % 8).to(tl.uint32) & ((1 << BITS) - 1)).to(tl.int32)


@triton.jit
def _scale(header: tensor, lane: tensor, F: constexpr) -> tensor:
    if F.scale == _F32_SCALE:
        scale = _plane(header, lane, tl.float32)
    elif F.scale == _E8M0_SCALE:
        # 2^(e - 128), as the codes are doubled. The two smallest are subnormal.
        exponent = tl.load(header + lane).to(tl.int32)
        bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
        scale = bits.to(tl.float32, bitcast=True)
    elif F.bf16_scales:
        scale = (_plane(header, lane, tl.uint16).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        scale = _plane(header, lane, tl.float16).to(tl.float32) * (1.0 / F.divisor)
    return scale


@triton.jit
def _group_terms(header: tensor, lane: tensor, field: tensor, F: constexpr) -> tuple[tensor, ...]:
    """A group's scale, and what is taken from each of its weights."""
    scale = _scale(header, lane, F)
    minimum = scale
    if F.minimum == _OWN_MINIMUM:
        minimum = _plane(header + 32, lane, tl.float16).to(tl.float32)
    fields = header + (64 if F.minimum == _OWN_MINIMUM else 32)
    if F.multiplier_bits > 0:
        multiplier = _field(fields, lane, field * F.multiplier_bits, F.multiplier_bits)
        scale *= (multiplier * F.step + F.offset).to(tl.float32)
        fields += F.superblock * 32 // F.group * F.multiplier_bits // 8 * 16
    else:
        field *= 0
    if F.minimum_bits > 0:
        minimum *= _field(fields, lane, field * F.minimum_bits, F.minimum_bits).to(tl.float32)
    if F.minimum == 0:
        minimum = tl.zeros_like(scale)
    return scale, minimum


@triton.jit
def _part(block: tensor, lane: tensor, STEP: constexpr, BITS: constexpr) -> tensor:
    """`BITS` bits of each of a step's four codes, a code to a byte."""
    word = _plane(block + STEP % BITS * 64, lane, tl.uint32)
    if BITS < 8:
        word = word >> (STEP // BITS * BITS) & (((1 << BITS) - 1) * 0x01010101)
    return word


@triton.jit
def _grid_entry(
    block: tensor, lane: tensor, extras: tensor, codebook: tensor, INDEX: constexpr, F: constexpr
) -> tensor:
    index = _plane(block + INDEX // 4 * 64, lane, tl.uint32) >> (INDEX % 4 * 8) & 255
    if F.index_high_bits > 0:
        index |= (extras >> (INDEX * F.index_high_bits) & ((1 << F.index_high_bits) - 1)) << 8
    return tl.load(codebook + 4 + index).to(tl.uint32)


@triton.jit
def _grid(block: tensor, lane: tensor, codebook: tensor, F: constexpr) -> tuple[tensor, ...]:
    """A block's four octets of 4-bit indices, then its extra bits."""
    WORDS: constexpr = F.indices // 4 + (1 if F.signs > 0 else 0)
    signs = _plane(block + (WORDS - 1) * 64, lane, tl.uint32)
    if F.signs == _EVEN_PARITY:
        extras = signs >> 28
        signs &= 0x0FFFFFFF
        parity = signs ^ signs << 16
        parity ^= parity << 8
        signs |= (parity ^ parity << 4) >> 28 << 28
    else:
        extras = tl.load(block + WORDS * 64 + lane).to(tl.uint32)
        if F.block_bytes > WORDS * 64 + 16:
            extras |= tl.load(block + WORDS * 64 + 16 + lane).to(tl.uint32) << 8
    octets = ()
    for i in tl.static_range(4):
        if F.indices == 4:
            octet = _grid_entry(block, lane, extras, codebook, i, F)
        else:
            octet = _grid_entry(block, lane, extras, codebook, 2 * i, F)
            octet |= _grid_entry(block, lane, extras, codebook, 2 * i + 1, F) << 4
        if F.octet_sign_bits > 0:
            negative = extras >> (F.indices * F.index_high_bits + i % F.octet_sign_bits) & 1
            octet |= negative * 0x11111111 << 3
        else:
            octet |= (signs >> i & 0x11111111) << 3
        octets += (octet,)
    return octets + (extras,)  # noqa: RUF005


@triton.jit
def _look_up(codebook: tensor, index: tensor) -> tensor:
    """Selects from four words, which is cheaper than a load for every weight."""
    odd = (index & 4) != 0
    low = tl.where(odd, tl.load(codebook + 1), tl.load(codebook))
    high = tl.where(odd, tl.load(codebook + 3), tl.load(codebook + 2))
    return tl.where(index < 8, low, high).to(tl.uint32) >> (index & 3) * 8 & 255


@triton.jit
def _float_column(block: tensor, lane: tensor, COLUMN: constexpr, F: constexpr) -> tensor:
    if F.coding == _F32:
        value = _plane(block + COLUMN * 64, lane, tl.float32)
    elif F.coding == _F16:
        value = _plane(block + COLUMN * 32, lane, tl.float16).to(tl.float32)
    elif F.coding == _BF16:
        pair = _plane(block + COLUMN // 2 * 64, lane, tl.uint32)
        value = (pair >> (COLUMN % 2 * 16) << 16).to(tl.float32, bitcast=True)
    else:
        # E4M3 has a half's fields, with an exponent that is lower by 8.
        byte = tl.load(block + COLUMN * 16 + lane).to(tl.uint16)
        half = ((byte & 127) << 7 | (byte & 128) << 8).to(tl.float16, bitcast=True)
        value = half.to(tl.float32) * 256
    return value


@triton.jit
def read_block(
    panel: tensor, index: tensor, lane: tensor, skipped: tensor, codebook: tensor, F: constexpr
) -> tuple[tensor, ...]:
    """The 32 columns of block `index` in row `lane` of `panel`; those three broadcast together."""
    superblocks, within = (skipped + index) // F.superblock, (skipped + index) % F.superblock
    header = panel + (superblocks * F.header_bytes + tl.maximum(index - within, 0) * F.block_bytes)
    block = panel + ((superblocks + 1) * F.header_bytes + index * F.block_bytes)
    columns = ()
    if F.coding <= _FP8:
        for column in tl.static_range(32):
            value = _float_column(block, lane, column, F)
            if F.coding == _FP8:
                value *= _scale(header, lane, F)
            columns += (value,)
    else:
        LOW: constexpr = 2 if F.bits == 3 else (4 if F.bits == 5 or F.bits == 6 else F.bits)
        if F.coding == _GRID:
            grid = _grid(block, lane, codebook, F)
        for step in tl.static_range(8):
            if step * 4 % F.group == 0:
                field = within * (32 // F.group) + step * 4 // F.group
                scale, minimum = _group_terms(header, lane, field, F)
                if F.block_multiplier_bits > 0:
                    multiplier = grid[4] >> (F.indices * F.index_high_bits + F.octet_sign_bits)
                    scale *= (multiplier * F.step + F.offset).to(tl.float32)
            if F.coding == _GRID:
                codes = grid[step // 2] >> (step % 2 * 4) & 0x0F0F0F0F
            else:
                codes = _part(block, lane, step, LOW)
                if F.bits > LOW:
                    codes |= _part(block + LOW * 64, lane, step, F.bits - LOW) << LOW
            for byte in tl.static_range(4):
                code = codes >> (8 * byte) & 255
                if F.coding >= _LOOKUP:
                    code = _look_up(codebook, code)
                # A code in the mantissa of 2^23 needs no conversion, which is a slow instruction.
                value = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + F.zero)
                columns += (value * scale - minimum,)
    return columns
