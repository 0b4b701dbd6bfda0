// Cached keys and values: their storage types, and the layouts that `attend` reads.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

constexpr ptrdiff_t kQ8Bytes = kBlockColumns + 2;

template <CacheType Type>
RUNTIME_INLINE inline F32 load_cached(const uint8_t* row, size_t column) {
  if constexpr (Type == CacheType::kF32) return load_floats(row + 4 * column);
  if constexpr (Type == CacheType::kF16) return load_f16(row + 2 * column);
  const uint8_t* block = row + column / kBlockColumns * kQ8Bytes;
  uint8_t scales[2 * kLanes];
  store_u16(scales, splat(int32_t{load_unaligned<uint16_t>(block + kBlockColumns)}));
  return to_float(load_i8(block + column % kBlockColumns)) * load_f16(scales);
}

template <CacheType Type>
void write(const float* values, int width, uint8_t* row) {
  if constexpr (Type == CacheType::kQ8) {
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
      // An infinity would turn the zero weight of a masked value into NaN.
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
          tile[Key] = load_cached<Type>(rows.data + (first + Key) * rows.stride, column);
          if constexpr (Key % 4 == 0) prefetch_line(prefetch);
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

template <CacheType Type>
void pack_values(const CachedRows& source, float* values, Prefetch& upcoming) {
  constexpr ptrdiff_t kStrip = 64;
  const CachedRows rows = source;
  Prefetch prefetch = upcoming;
  for (ptrdiff_t key = 0; key < rows.count; ++key) {
    const uint8_t* row = rows.data + key * rows.stride;
    for (ptrdiff_t strip = 0; strip < rows.width; strip += kStrip) {
      float* target = values + strip * kPageTokens + key * kStrip;
      prefetch_line(prefetch);
      unroll<kStrip / kLanes>([&]<int V>() RUNTIME_INLINE {
        const ptrdiff_t column = strip + ptrdiff_t{V} * kLanes;
        const bool padding = V >= kBlockVectors && column >= rows.width;
        store_unaligned(target + ptrdiff_t{V} * kLanes,
                        padding ? F32{} : load_cached<Type>(row, column));
      });
    }
  }
  upcoming = prefetch;
}

}  // namespace

void add_cache_kernels(Kernels& kernels) {
  unroll<kCacheTypeCount>([&]<int I>() {
    constexpr auto kType = static_cast<CacheType>(I);
    kernels.cache[I] = {write<kType>, read<kType>, pack_keys<kType>, pack_values<kType>};
  });
}

}  // namespace runtime::RUNTIME_ISA
