// Cached keys and values: their storage types, and the layouts that `attend` reads.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

constexpr ptrdiff_t kQ8Bytes = kBlockColumns + 2;

template <CacheType Type>
RUNTIME_INLINE inline F32 load_cached(const uint8_t* row, size_t column) {
  if constexpr (Type == CacheType::kF32) return load_floats(row + 4 * column);
  if constexpr (Type == CacheType::kF16) return load_f16(row + 2 * column);
  if constexpr (Type == CacheType::kI16)
    return to_float(load_u16(row + kI16Codes + 2 * column) << 16 >> 16) *
           load_unaligned<float>(row);
  const uint8_t* block = row + column / kBlockColumns * kQ8Bytes;
  uint8_t scales[2 * kLanes];
  store_u16(scales, splat(int32_t{load_unaligned<uint16_t>(block + kBlockColumns)}));
  return to_float(load_i8(block + column % kBlockColumns)) * load_f16(scales);
}

// What brings rows with these sums of squares to kFixedLength.
inline F32 fixed_factors(F32 squares, F32& scales) {
  const F32 lengths = square_root(squares);
  scales = lengths * (1 / kFixedLength);
  return lengths > 1e-18F ? kFixedLength / lengths : F32{};
}

// Returns the scale. `codes` may be the row itself.
RUNTIME_INLINE inline float to_fixed_point(const float* row, int width, uint8_t* codes) {
  F32 squares{};
  for (int i = 0; i < width; i += kLanes) squares += load_floats(row + i) * load_floats(row + i);
  F32 scale;
  const F32 factors = fixed_factors(lane_sum(squares), scale);
  for (ptrdiff_t i = 0; i < width; i += kLanes)
    store_u16(codes + 2 * i, round_to_int(load_floats(row + i) * factors));
  return scale[0];
}

template <CacheType Type>
void write(const float* values, int width, uint8_t* row) {
  if constexpr (Type == CacheType::kI16) {
    store_unaligned(row, to_fixed_point(values, width, row + kI16Codes));
  } else if constexpr (Type == CacheType::kQ8) {
    for (int column = 0; column < width; column += kBlockColumns, row += kQ8Bytes) {
      I32 codes[kBlockVectors];
      uint8_t scales[2 * kLanes];
      store_f16(scales, splat(quantize_block(values + column, row, codes)));
      __builtin_memcpy(row + kBlockColumns, scales, 2);
    }
  } else {
    for (ptrdiff_t column = 0; column < width; column += kLanes) {
      const F32 x = load_floats(values + column);
      if constexpr (Type == CacheType::kF32) store_unaligned(row + 4 * column, x);
      // Saturates: a row with an infinity has no length.
      if constexpr (Type == CacheType::kF16)
        store_f16(row + 2 * column, min(splat(65504.0F), max(splat(-65504.0F), x)));
    }
  }
}

template <CacheType Type>
void read(const uint8_t* row, int width, float* values) {
  for (int column = 0; column < width; column += kLanes)
    store_unaligned(values + column, load_cached<Type>(row, column));
}

template <CacheType Type>
void pack_keys(const CachedRows& source, float* keys, Prefetch& upcoming) {
  const CachedRows rows = source;
  Prefetch prefetch = upcoming;
  for (ptrdiff_t first = 0; first < kPageTokens; first += kLanes) {
    for (ptrdiff_t column = 0; column < rows.width; column += kLanes) {
      F32 tile[kLanes] = {};
      if (first < rows.count) {
        unroll<kLanes>([&]<int Key>() RUNTIME_INLINE {
          tile[Key] =
              load_cached<Type>(rows.data + (first + Key) * rows.stride, rows.column + column);
          if constexpr (Key % 8 == 0) prefetch_line<4>(prefetch);
        });
        transpose(tile);
      }
      unroll<kLanes>([&]<int I>() RUNTIME_INLINE {
        store_unaligned(keys + (column + I) * kPageTokens + first, tile[I]);
      });
    }
  }
  upcoming = prefetch;
}

inline I32 pair_up(F32 first, F32 second) {
  return (round_to_int(first) & 0xffff) | round_to_int(second) << 16;
}

void to_fixed_point_keys(float* keys, int width) {
  constexpr int kVectors = lesser(4, kPageTokens / kLanes);
  for (float* lanes = keys; lanes < keys + kPageTokens; lanes += ptrdiff_t{kVectors} * kLanes) {
    const auto at = [&](ptrdiff_t row, ptrdiff_t v) {
      return lanes + row * kPageTokens + v * kLanes;
    };
    F32 factors[kVectors] = {};
    F32 scales[kVectors];
    for (int row = 0; row < width; ++row) {
      unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
        factors[V] = multiply_add(load_floats(at(row, V)), load_floats(at(row, V)), factors[V]);
      });
    }
    unroll<kVectors>([&]<int V>()
                         RUNTIME_INLINE { factors[V] = fixed_factors(factors[V], scales[V]); });
    for (int row = 0; row < width; row += 2) {
      unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
        store_unaligned(at(row / 2, V), pair_up(load_floats(at(row, V)) * factors[V],
                                                load_floats(at(row + 1, V)) * factors[V]));
      });
    }
    unroll<kVectors>([&]<int V>() RUNTIME_INLINE { store_unaligned(at(width / 2, V), scales[V]); });
  }
}

void to_fixed_point_row(float* row, int width, float factor) {
  row[width / 2] = to_fixed_point(row, width, reinterpret_cast<uint8_t*>(row)) * factor;
}

// Lane i becomes the sum of vector i.
template <int Size = kLanes / 2>
RUNTIME_INLINE inline F32 sum_each(F32 (&vectors)[kLanes]) {
  unroll<Size>([&]<int I>() RUNTIME_INLINE {
    exchange_blocks<Size>(vectors[I], vectors[I + Size]);
    vectors[I] += vectors[I + Size];
  });
  if constexpr (Size > 1) return sum_each<Size / 2>(vectors);
  return vectors[0];
}

template <CacheType Type>
void pack_values(const CachedRows& source, float* values, Prefetch& upcoming) {
  constexpr ptrdiff_t kStrip = kValueStrip;
  const CachedRows rows = source;
  Prefetch prefetch = upcoming;
  for (ptrdiff_t first = 0; first < kPageTokens; first += kLanes) {
    store_unaligned(values + first, F32{});
    if (first >= rows.count) continue;
    const uint8_t* group = rows.data + first * rows.stride;
    F32 squares[kLanes] = {};
    for (int column = 0; column < rows.width; column += kLanes) {
      unroll<kLanes>([&]<int Key>() RUNTIME_INLINE {
        const F32 x = load_cached<Type>(group + Key * rows.stride, rows.column + column);
        squares[Key] = multiply_add(x, x, squares[Key]);
        if constexpr (Key % 8 == 0) prefetch_line(prefetch);
      });
    }
    F32 scales;
    const F32 factors = fixed_factors(
        lane_numbers() < static_cast<int>(rows.count - first) ? sum_each(squares) : F32{}, scales);
    store_unaligned(values + first, scales);

    for (int key = 0; key < lesser<ptrdiff_t>(kLanes, rows.count - first); key += 2) {
      const uint8_t* row = group + key * rows.stride;
      float* target = values + kPageTokens + (first + key) / 2 * kStrip;
      for (ptrdiff_t strip = 0; strip < rows.width; strip += kStrip) {
        prefetch_line(prefetch);
        unroll<kStrip / kLanes>([&]<int V>() RUNTIME_INLINE {
          const ptrdiff_t column = strip + ptrdiff_t{V} * kLanes;
          I32 pairs{};
          if (V < kBlockVectors || column < rows.width) {
            pairs = pair_up(
                load_cached<Type>(row, rows.column + column) * factors[key],
                load_cached<Type>(row + rows.stride, rows.column + column) * factors[key + 1]);
          }
          store_unaligned(target + strip * (kPageTokens / 2) + ptrdiff_t{V} * kLanes, pairs);
        });
      }
    }
  }
  upcoming = prefetch;
}

}  // namespace

void add_cache_kernels(Kernels& kernels) {
  kernels.to_fixed_point_row = to_fixed_point_row;
  kernels.to_fixed_point_keys = to_fixed_point_keys;
  unroll<kCacheTypeCount>([&]<int I>() {
    constexpr auto kType = static_cast<CacheType>(I);
    kernels.cache[I] = {write<kType>, read<kType>, pack_keys<kType>, pack_values<kType>};
  });
}

}  // namespace runtime::RUNTIME_ISA
