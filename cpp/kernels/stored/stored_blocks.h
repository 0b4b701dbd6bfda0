// Reads rows as a file stores them, a vector of rows at a time. Their words are transposed as they
// are loaded, so all that follows stays within a lane. The importers describe each type's layout.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

// The forms of the types that the importers mark as usual.
inline constexpr Form kUsualForms[] = {forms::kCentred<8>,
                                       forms::kCentred<5>,
                                       forms::kCentred<4>,
                                       forms::kIq4Nl,
                                       forms::kMxfp4,
                                       forms::kShiftedK<4, 32, 6>,
                                       forms::kShiftedK<5, 32, 6>,
                                       forms::kCentredK<6, 8>};
inline constexpr int kUsualCount = sizeof(kUsualForms) / sizeof(Form);

inline constexpr int32_t kNibbles = 0x0f0f0f0f;
inline constexpr int32_t kSignBits = ~0x7f7f7f7f;

// Four words of each of `Count` rows, one row after the other.
template <int Count>
RUNTIME_INLINE inline auto side_by_side(const uint8_t* first, ptrdiff_t stride) {
  if constexpr (Count == 1) {
    return load_unaligned<int32_t __attribute__((vector_size(16)))>(first);
  } else {
    const auto low = side_by_side<Count / 2>(first, stride);
    const auto high = side_by_side<Count / 2>(first + Count / 2 * stride, stride);
    return [&]<int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
      return __builtin_shufflevector(low, high, I...);
    }(std::make_integer_sequence<int, 4 * Count>());
  }
}

// Within every four lanes, runs of `Run` from a half of each in turn.
template <int Run, int Half>
RUNTIME_INLINE inline I32 zip(I32 a, I32 b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
    return __builtin_shufflevector(
        a, b, (I / Run % 2 * kLanes + I / 4 * 4 + 2 * Half + (Run == 1 ? I % 4 / 2 : I % 2))...);
  }(std::make_integer_sequence<int, kLanes>());
}

// The same block of a vector of rows.
struct StoredBlocks {
  const uint8_t* first;
  ptrdiff_t stride;

  struct Quad {
    I32 words[4];
  };

  RUNTIME_INLINE Quad quad(ptrdiff_t offset) const {
    I32 rows[4];
    unroll<4>([&]<int I>() RUNTIME_INLINE {
      rows[I] = side_by_side<kLanes / 4>(first + offset + I * stride, 4 * stride);
    });
    const I32 low[] = {zip<1, 0>(rows[0], rows[1]), zip<1, 0>(rows[2], rows[3])};
    const I32 high[] = {zip<1, 1>(rows[0], rows[1]), zip<1, 1>(rows[2], rows[3])};
    return {zip<2, 0>(low[0], low[1]), zip<2, 1>(low[0], low[1]), zip<2, 0>(high[0], high[1]),
            zip<2, 1>(high[0], high[1])};
  }

  template <class Value>
  RUNTIME_INLINE void copy(ptrdiff_t offset, uint8_t* plane) const {
#pragma GCC unroll 16
    for (ptrdiff_t row = 0; row < kLanes; ++row)
      store_unaligned(plane + row * sizeof(Value),
                      load_unaligned<Value>(first + offset + row * stride));
  }
};

// Trades the bits of `a` that lie `shift` above `mask` for those of `b` under it.
RUNTIME_INLINE inline void trade(I32& a, I32& b, int shift, int32_t mask) {
  const I32 traded = (a >> shift ^ b) & mask;
  a ^= traded << shift;
  b ^= traded;
}

// Bit 4s + j becomes bit s of byte j. Each trade swaps two bits of a bit's number.
RUNTIME_INLINE inline I32 plane_of_bits(I32 bits) {
  trade(bits, bits, 3, 0x0a0a0a0a);
  trade(bits, bits, 6, 0x00cc00cc);
  trade(bits, bits, 12, 0x0000f0f0);
  trade(bits, bits, 8, 0x0000ff00);
  return bits;
}

// The six-bit multipliers of Q4_K and Q5_K, or else their minimums, four to a word.
struct SixBitFields {
  I32 words[2];

  RUNTIME_INLINE SixBitFields(const StoredBlocks::Quad& head, int which)
      : words{head.words[1 + which] & 0x3f3f3f3f, (head.words[3] >> 4 * which & kNibbles) |
                                                      (head.words[1 + which] >> 2 & 0x30303030)} {}
};

template <Form F>
inline constexpr int kStoredBytes =
    (F.header_bytes() + F.superblock * F.block_bytes()) / kPanelRows;

// Fetches the panel that comes next, at the pace that this one is read, as a few streams.
class PanelFetcher {
 public:
  PanelFetcher(const uint8_t* upcoming, ptrdiff_t stride)
      : next_(upcoming), gap_(kPanelRows / kStreams * stride) {}

  template <int Bytes>
  RUNTIME_INLINE void step() {
    unroll<kStreams>([&]<int Stream>() RUNTIME_INLINE {
#pragma GCC unroll 8
      for (int line = 0; line < Bytes / kStreams; line += kCacheLine)
        __builtin_prefetch(next_ + Stream * gap_ + line, 0, 3);
    });
    next_ += Bytes / kStreams;
  }

 private:
  static constexpr int kStreams = 4;

  const uint8_t* next_;
  ptrdiff_t gap_;
};

}  // namespace runtime::RUNTIME_ISA
