// One row by weights that are still as their file stores them, with the bits of the packed kernels.
#include "kernels/matmul/block_sums.h"
#include "kernels/stored/stored_blocks.h"

namespace runtime::RUNTIME_ISA {
namespace {

// Of each lane's low half.
RUNTIME_INLINE inline F32 from_halves(I32 bits) {
  uint8_t halves[2 * kLanes];
  store_u16(halves, bits);
  return load_f16(halves);
}

// Adds one superblock of a vector of rows to their sums.
template <Form F>
struct Adder {
  StoredBlocks from;
  const Q8Block* x;
  const Codebook* codebook;
  PanelFetcher& fetcher;
  F32 (&sums)[1][1];

  RUNTIME_INLINE void add() const {
    if constexpr (F.superblock == 1)
      add_single_block();
    else if constexpr (F.has_minimum())
      add_q4_k();
    else
      add_q6_k();
  }

 private:
  static constexpr int kBytes = kStoredBytes<F>;
  static constexpr Codes C = packed_codes(F);

  // 32 bytes of each row.
  struct Octet {
    StoredBlocks::Quad quads[2];

    RUNTIME_INLINE Octet(const StoredBlocks& from, ptrdiff_t offset)
        : quads{from.quad(offset), from.quad(offset + 16)} {}
    RUNTIME_INLINE I32 operator[](int step) const { return quads[step / 4].words[step % 4]; }
  };

  template <class CodesOf>
  struct Block {
    CodesOf codes;
    F32 factors[2];  // of two groups, or a scale and a minimum

    RUNTIME_INLINE F32 scale(int group) const { return factors[group]; }
    RUNTIME_INLINE F32 minimum(int /*group*/) const { return factors[1]; }
  };

  template <class CodesOf>
  RUNTIME_INLINE void add(ptrdiff_t index, F32 first, F32 second, CodesOf codes) const {
    const Block<CodesOf> block{codes, {first, second}};
    add_block<C, ByteDot<F.max_code()>>(&block, &x, index, sums);
  }

  RUNTIME_INLINE void add_single_block() const {
    fetcher.step<kLanes * kBytes>();
    const StoredBlocks::Quad head = from.quad(0);
    F32 scale;
    if constexpr (F.scale == ScaleType::kE8m0) {
      const I32 exponent = head.words[0] & 255;
      scale = as_float(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    } else {
      scale = from_halves(head.words[0]);
    }
    if constexpr (F.bits == 8) {
      const Octet bytes(from, 2);
      add(0, scale, scale, [&](int step) RUNTIME_INLINE { return bytes[step] ^ kSignBits; });
    } else {
      const StoredBlocks::Quad nibbles = from.quad(kBytes - 16);
      const I32 fifths = plane_of_bits(shift_right(head.words[0], 16) | head.words[1] << 16);
      add(0, scale, scale, [&](int step) RUNTIME_INLINE {
        const I32 low = nibbles.words[step % 4] >> step / 4 * 4 & kNibbles;
        if constexpr (F.coding == Coding::kLookup) return look_up(codebook->codes, low);
        const I32 fifth = step < 4 ? fifths << (4 - step) : fifths >> (step - 4);
        return F.bits == 5 ? low | (fifth & 0x10101010) : low;
      });
    }
  }

  RUNTIME_INLINE void add_q4_k() const {
    const StoredBlocks::Quad head = from.quad(0);
    const F32 scale = from_halves(head.words[0]);
    const F32 minimum_scale = from_halves(head.words[0] >> 16);
    const SixBitFields multipliers(head, 0);
    const SixBitFields minimums(head, 1);
    const Octet fifths(from, 16);
#pragma GCC unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      fetcher.step<kLanes * kBytes / 4>();
      const Octet nibbles(from, kBytes - 128 + 32 * pair);
      unroll<2>([&]<int High>() RUNTIME_INLINE {
        const int block = 2 * pair + High;
        const auto field = [&](const SixBitFields& fields) RUNTIME_INLINE {
          return to_float(fields.words[pair / 2] >> (block & 3) * 8 & 63);
        };
        add(block, scale * field(multipliers), minimum_scale * field(minimums),
            [&](int step) RUNTIME_INLINE {
              const I32 low = nibbles[step] >> 4 * High & kNibbles;
              return F.bits == 5 ? low | (fifths[step] >> block & 0x01010101) << 4 : low;
            });
      });
    }
  }

  RUNTIME_INLINE void add_q6_k() const {
    const StoredBlocks::Quad multipliers = from.quad(192);
    const F32 scale = from_halves(from.quad(194).words[3] >> 16);
#pragma GCC unroll 1
    for (int half = 0; half < 2; ++half) {
      const Octet nibbles[] = {{from, 64 * half}, {from, 64 * half + 32}};
      const Octet tops(from, 128 + 32 * half);
      unroll<4>([&]<int I>() RUNTIME_INLINE {
        fetcher.step<kLanes * kBytes / 8>();
        const auto group_scale = [&](int byte) RUNTIME_INLINE {
          return scale * to_float(multipliers.words[2 * half + I / 2] << (24 - 8 * byte) >> 24);
        };
        add(4 * half + I, group_scale(I % 2 * 2), group_scale(I % 2 * 2 + 1),
            [&](int step) RUNTIME_INLINE {
              const I32 top = I < 2 ? tops[step] << (4 - 2 * I) : tops[step] >> (2 * I - 4);
              return (nibbles[I % 2][step] >> I / 2 * 4 & kNibbles) | (top & 0x30303030);
            });
      });
    }
  }
};

template <Form F>
void multiply(const StoredPanel& rows, const PanelLayout& layout, const uint8_t* row, float* out) {
  const ptrdiff_t stride = rows.stride;
  PanelFetcher fetcher(rows.upcoming, stride);
#pragma GCC unroll 1
  for (ptrdiff_t lane = 0; lane < kPanelRows; lane += kLanes) {
    const uint8_t* source = rows.data + lane * stride;
    const auto* x = reinterpret_cast<const Q8Block*>(row);
    F32 sums[1][1] = {};
    for (int left = layout.blocks; left > 0; left -= F.superblock) {
      Adder<F>{{source, stride}, x, layout.codebook, fetcher, sums}.add();
      source += kStoredBytes<F>;
      x += F.superblock;
    }
    store_unaligned(out + lane, sums[0][0]);
  }
}

}  // namespace

void add_stored_products(Kernels& kernels) {
  unroll<kUsualCount>([&]<int I>() {
    kernels.forms[forms::index_of(kUsualForms[I])].multiply_stored = multiply<kUsualForms[I]>;
  });
}

}  // namespace runtime::RUNTIME_ISA
