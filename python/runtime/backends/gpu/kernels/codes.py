"""Reads the codes and scales of every form in cpp/quant/forms.h, steered by its fields."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import ON_A_GPU

# The numbers of that header's Coding, ScaleType, Minimum and Signs.
F32, F16, BF16, FP8, INT8, LINEAR, LOOKUP, GRID = map(constexpr, range(8))
HALF_SCALE, F32_SCALE, E8M0_SCALE = map(constexpr, (1, 2, 3))
_OWN_MINIMUM = constexpr(1)
_EVEN_PARITY = constexpr(2)


@triton.jit
def read_plane(start: tensor, lane: tensor, TYPE: constexpr) -> tensor:
    return tl.load(start.to(tl.pointer_type(TYPE)) + lane)


@triton.jit
def _float_of(small: tensor) -> tensor:
    """Of an integer below 2^22 in size, without the slow conversion."""
    return (small + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def _field(planes: tensor, lane: tensor, bit: tensor, BITS: constexpr) -> tensor:
    plane = planes + bit // 8 * 16
    value = tl.load(plane + lane).to(tl.uint32)
    if 8 % BITS != 0:
        value |= tl.load(plane + 16 + lane).to(tl.uint32) << 8
    return (value >> (bit % 8).to(tl.uint32) & ((1 << BITS) - 1)).to(tl.int32)


@triton.jit
def read_scale(header: tensor, lane: tensor, F: constexpr) -> tensor:
    if F.scale == F32_SCALE:
        scale = read_plane(header, lane, tl.float32)
    elif F.scale == E8M0_SCALE:
        # 2^(e - 128), as the codes are doubled. The two smallest are subnormal.
        exponent = tl.load(header + lane).to(tl.int32)
        bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
        scale = bits.to(tl.float32, bitcast=True)
    elif F.bf16_scales:
        bits = read_plane(header, lane, tl.uint16).to(tl.uint32) << 16
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = read_plane(header, lane, tl.float16).to(tl.float32) * (1.0 / F.divisor)
    return scale


@triton.jit
def _group_terms(header: tensor, lane: tensor, field: tensor, F: constexpr) -> tuple[tensor, ...]:
    """A group's scale, and what is taken from each of its weights."""
    scale = read_scale(header, lane, F)
    minimum = scale
    if F.minimum == _OWN_MINIMUM:
        minimum = read_plane(header + 32, lane, tl.float16).to(tl.float32)
    fields = header + (64 if F.minimum == _OWN_MINIMUM else 32)
    if F.multiplier_bits > 0:
        multiplier = _field(fields, lane, field * F.multiplier_bits, F.multiplier_bits)
        scale *= _float_of(multiplier * F.step + F.offset)
        fields += F.superblock * 32 // F.group * F.multiplier_bits // 8 * 16
    else:
        field *= 0
    if F.minimum_bits > 0:
        minimum *= _float_of(_field(fields, lane, field * F.minimum_bits, F.minimum_bits))
    if F.minimum == 0:
        minimum = tl.zeros_like(scale)
    return scale, minimum


@triton.jit
def _part(block: tensor, lane: tensor, STEP: constexpr, BITS: constexpr) -> tensor:
    """`BITS` bits of each of a step's four codes, a code to a byte."""
    word = read_plane(block + STEP % BITS * 64, lane, tl.uint32)
    if BITS < 8:
        word = word >> (STEP // BITS * BITS) & (((1 << BITS) - 1) * 0x01010101)
    return word


@triton.jit
def _grid_entry(
    block: tensor, lane: tensor, extras: tensor, codebook: tensor, INDEX: constexpr, F: constexpr
) -> tensor:
    index = read_plane(block + INDEX // 4 * 64, lane, tl.uint32) >> (INDEX % 4 * 8) & 255
    if F.index_high_bits > 0:
        index |= (extras >> (INDEX * F.index_high_bits) & ((1 << F.index_high_bits) - 1)) << 8
    return tl.load(codebook + 4 + index).to(tl.uint32)


@triton.jit
def _grid(block: tensor, lane: tensor, codebook: tensor, F: constexpr) -> tuple[tensor, ...]:
    """A block's four octets of 4-bit indices, then its extra bits."""
    WORDS: constexpr = F.indices // 4 + (1 if F.signs > 0 else 0)
    signs = read_plane(block + (WORDS - 1) * 64, lane, tl.uint32)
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
def permute(low: tensor, high: tensor, selector: tensor) -> tensor:
    """Each of the selector's four low nibbles picks one of the eight bytes of two words."""
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    selector = tl.cast(selector, tl.uint32)
    if ON_A_GPU:
        word = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    else:
        both, word = high.to(tl.uint64) << 32 | low, 0
        for byte in tl.static_range(4):
            word |= (both >> (selector >> 4 * byte & 7) * 8 & 255).to(tl.uint32) << 8 * byte
    return word


@triton.jit
def _look_up(table: tl.tuple, indices: tensor) -> tensor:
    """The codes of a word's four indices. Selecting is cheaper than a load for every weight."""
    nibbles = permute(indices | indices >> 4, 0, 0x4420)
    low = permute(table[0], table[1], nibbles & 0x7777)
    high = permute(table[2], table[3], nibbles & 0x7777)
    return permute(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def locate(panel: tensor, index: tensor, skipped: tensor, F: constexpr) -> tuple[tensor, ...]:
    """A block's header, its codes, and its place in its superblock."""
    superblocks, within = (skipped + index) // F.superblock, (skipped + index) % F.superblock
    header = panel + (superblocks * F.header_bytes + tl.maximum(index - within, 0) * F.block_bytes)
    return header, panel + ((superblocks + 1) * F.header_bytes + index * F.block_bytes), within


@triton.jit
def read_codes(
    panel: tensor, index: tensor, lane: tensor, skipped: tensor, codebook: tensor, F: constexpr
) -> tuple[tuple[tensor, ...], ...]:
    """A block's eight words of four codes, and each group's scale and minimum."""
    LOW: constexpr = 2 if F.bits == 3 else (4 if F.bits == 5 or F.bits == 6 else F.bits)
    header, block, within = locate(panel, index, skipped, F)
    words, scales, minimums, table = (), (), (), ()
    if F.coding >= LOOKUP:
        for i in tl.static_range(4):
            table += (tl.load(codebook + i),)
    if F.coding == GRID:
        grid = _grid(block, lane, codebook, F)
    for group in tl.static_range(32 // F.group):
        scale, minimum = _group_terms(header, lane, within * (32 // F.group) + group, F)
        if F.block_multiplier_bits > 0:
            multiplier = grid[4] >> (F.indices * F.index_high_bits + F.octet_sign_bits)
            scale *= _float_of(multiplier * F.step + F.offset)
        scales += (scale,)
        minimums += (minimum,)
    for step in tl.static_range(8):
        if F.coding == GRID:
            codes = grid[step // 2] >> (step % 2 * 4) & 0x0F0F0F0F
        else:
            codes = _part(block, lane, step, LOW)
            if F.bits > LOW:
                codes |= _part(block + LOW * 64, lane, step, F.bits - LOW) << LOW
        if F.coding >= LOOKUP:
            codes = _look_up(table, codes)
        words += (codes,)
    return words, scales, minimums
