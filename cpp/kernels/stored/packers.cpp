// Packs the common types to the bytes that their importers give, a vector of rows at a time.
#include "kernels/stored/stored_blocks.h"

namespace runtime::RUNTIME_ISA {
namespace {

// Field f of each byte of word w becomes field w of that byte of word f.
template <int Bits, int Count = 8 / Bits>
RUNTIME_INLINE inline void transpose_fields(I32 (&words)[Count]) {
  constexpr int32_t kMasks[] = {0x55555555, 0x33333333, kNibbles};
  unroll<__builtin_ctz(Count)>([&]<int Level>() RUNTIME_INLINE {
    constexpr int kShift = Bits << Level;
    unroll<Count>([&]<int I>() RUNTIME_INLINE {
      if constexpr ((I >> Level & 1) == 0)
        trade(words[I], words[I + (1 << Level)], kShift, kMasks[__builtin_ctz(kShift)]);
    });
  });
}

// The six-bit values of four bytes, without their gaps.
RUNTIME_INLINE inline I32 squeezed(I32 bytes) {
  const I32 pairs = (bytes & 0x003f003f) | (bytes >> 2 & 0x0fc00fc0);
  return (pairs & 0xfff) | (pairs >> 4 & 0xfff000);
}

// Moves one superblock of a vector of rows into its panel.
template <Form F>
struct Mover {
  StoredBlocks from;
  uint8_t* header;
  ptrdiff_t lane;
  PanelFetcher& fetcher;

  RUNTIME_INLINE void move() const {
    if constexpr (F.superblock == 1)
      move_block();
    else if constexpr (F.has_minimum())
      move_q4_k();
    else
      move_q6_k();
  }

 private:
  static constexpr int kBytes = kStoredBytes<F>;

  RUNTIME_INLINE void put(ptrdiff_t block, ptrdiff_t word, I32 value) const {
    store_unaligned(
        header + F.header_bytes() + block * F.block_bytes() + word * kWordPlane + 4 * lane, value);
  }

  template <int Count>
  RUNTIME_INLINE void put_fields(ptrdiff_t plane, I32 bytes) const {
    uint8_t* target = header + (F.scale_bytes() + plane) * kBytePlane + lane;
    unroll<Count>([&]<int I>()
                      RUNTIME_INLINE { store_i8(target + I * kBytePlane, bytes >> 8 * I); });
  }

  // A quarter of the superblock: 32 bytes with one block's low bits under another's.
  RUNTIME_INLINE void move_nibbles(ptrdiff_t offset, ptrdiff_t low, ptrdiff_t high) const {
    fetcher.step<kLanes * kBytes / 4>();
    StoredBlocks::Quad early = from.quad(offset);
    StoredBlocks::Quad late = from.quad(offset + 16);
    unroll<4>([&]<int I>() RUNTIME_INLINE {
      trade(early.words[I], late.words[I], 4, kNibbles);
      put(low, I, early.words[I]);
      put(high, I, late.words[I]);
    });
  }

  RUNTIME_INLINE void move_block() const {
    fetcher.step<kLanes * kBytes>();
    using Scale = std::conditional_t<F.scale_bytes() == 1, uint8_t, uint16_t>;
    from.copy<Scale>(0, header + lane * sizeof(Scale));
    unroll<F.low_bits() / 4>([&]<int Part>() RUNTIME_INLINE {
      const StoredBlocks::Quad codes = from.quad(kBytes - 4 * F.low_bits() + 16 * Part);
      unroll<4>([&]<int I>() RUNTIME_INLINE {
        put(0, 4 * Part + I, codes.words[I] ^ (F.bits == 8 ? kSignBits : 0));
      });
    });
    if constexpr (F.bits == 5) put(0, 4, plane_of_bits(from.quad(2).words[0]));
  }

  RUNTIME_INLINE void move_q4_k() const {
    const StoredBlocks::Quad head = from.quad(0);
    unroll<2>([&]<int I>() RUNTIME_INLINE {
      store_u16(header + I * kHalfPlane + 2 * lane, head.words[0] >> 16 * I);
      const SixBitFields fields(head, I);
      put_fields<3>(6 * I, squeezed(fields.words[0]));
      put_fields<3>(6 * I + 3, squeezed(fields.words[1]));
    });
#pragma GCC unroll 1
    for (ptrdiff_t i = 0; i < 4; ++i) move_nibbles(kBytes - 128 + 32 * i, 2 * i, 2 * i + 1);
    if constexpr (F.bits == 5) {
      const StoredBlocks::Quad quads[] = {from.quad(16), from.quad(32)};
      I32 bits[8];
      unroll<8>([&]<int I>() RUNTIME_INLINE { bits[I] = quads[I / 4].words[I % 4]; });
      transpose_fields<1>(bits);
      unroll<8>([&]<int I>() RUNTIME_INLINE { put(I, 4, bits[I]); });
    }
  }

  RUNTIME_INLINE void move_q6_k() const {
    from.copy<uint16_t>(208, header + 2 * lane);
    const StoredBlocks::Quad multipliers = from.quad(192);
#pragma GCC unroll 1
    for (ptrdiff_t i = 0; i < 4; ++i) {
      put_fields<4>(4 * i, multipliers.words[i] ^ kSignBits);
      move_nibbles(32 * i, i + (i & 2), i + (i & 2) + 2);
    }
#pragma GCC unroll 1
    for (ptrdiff_t half = 0; half < 2; ++half) {
      const StoredBlocks::Quad quads[] = {from.quad(128 + 32 * half), from.quad(144 + 32 * half)};
      unroll<2>([&]<int Word>() RUNTIME_INLINE {
        I32 bits[4];
        unroll<4>([&]<int I>() RUNTIME_INLINE { bits[I] = quads[I / 2].words[I % 2 * 2 + Word]; });
        transpose_fields<2>(bits);
        unroll<4>([&]<int I>() RUNTIME_INLINE { put(4 * half + I, 4 + Word, bits[I]); });
      });
    }
  }
};

template <Form F>
void pack(const StoredPanel& rows, const PanelLayout& layout, uint8_t* panel) {
  const ptrdiff_t stride = rows.stride;
  const uint8_t* source = rows.data;
  PanelFetcher fetcher(rows.upcoming, stride);
  for (int left = layout.blocks; left > 0; left -= F.superblock) {
#pragma GCC unroll 1
    for (ptrdiff_t lane = 0; lane < kPanelRows; lane += kLanes)
      Mover<F>{{source + lane * stride, stride}, panel, lane, fetcher}.move();
    source += kStoredBytes<F>;
    panel += kPanelRows * kStoredBytes<F>;
  }
}

}  // namespace

void add_packers(Kernels& kernels) {
  unroll<kUsualCount>(
      [&]<int I>() { kernels.forms[forms::index_of(kUsualForms[I])].pack = pack<kUsualForms[I]>; });
}

}  // namespace runtime::RUNTIME_ISA
