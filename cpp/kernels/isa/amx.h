// The AMX tile instructions, and a software model of them for machines that have none.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/simd.h"

namespace runtime::avx512 {

inline constexpr int kTileRows = 16;
inline constexpr int kTileRowBytes = 64;

// Tiles 0 to 3 hold sums, 4 and 5 input rows, 6 and 7 weights as word planes.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  consteval TileConfig() {
    for (int tile = 0; tile < 8; ++tile) {
      row_bytes[tile] = kTileRowBytes;
      rows[tile] = kTileRows;
    }
  }
};

enum class TileProduct : uint8_t { kSigned, kUnsignedWeights, kUnsignedInput, kUnsigned, kBf16 };

// In assembly: GCC 12's intrinsics do not tell the compiler which memory they touch.
class HardwareTiles {
 public:
  // The other calls work while one of these lives.
  struct Configured {
    Configured() {
      static constexpr TileConfig kConfig;
      asm volatile("ldtilecfg %0" : : "m"(kConfig));
    }
    ~Configured() { asm volatile("tilerelease"); }
    Configured(const Configured&) = delete;
    Configured& operator=(const Configured&) = delete;
  };

  template <int T>
  void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(T));
  }
  template <int T>
  void load(const void* source, ptrdiff_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(T) : "memory");
  }
  // Of data that is not wanted again soon, and should leave the first-level cache to the rest.
  template <int T>
  void stream(const void* source, ptrdiff_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(T) : "memory");
  }
  template <int T>
  void store(void* target, ptrdiff_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(stride), "i"(T) : "memory");
  }
  template <TileProduct Product, int Sums, int Input, int Weights>
  void multiply() {
    if constexpr (Product == TileProduct::kUnsignedWeights) {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Weights));
    } else if constexpr (Product == TileProduct::kSigned) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Weights));
    } else if constexpr (Product == TileProduct::kUnsignedInput) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Weights));
    } else if constexpr (Product == TileProduct::kUnsigned) {
      asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Weights));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(Sums), "i"(Input), "i"(Weights));
    }
  }
};

// Reads and writes exactly the memory that the instructions do, so sanitizers check that too.
class ModelTiles {
 public:
  struct Configured {};

  template <int T>
  void zero() {
    for (I32& row : tiles_[T]) row = I32{};
  }
  template <int T>
  [[gnu::noinline]] void load(const void* source, ptrdiff_t stride) {
    for (int row = 0; row < kTileRows; ++row)
      tiles_[T][row] = load_words(static_cast<const uint8_t*>(source) + row * stride);
  }
  template <int T>
  void stream(const void* source, ptrdiff_t stride) {
    load<T>(source, stride);
  }
  template <int T>
  [[gnu::noinline]] void store(void* target, ptrdiff_t stride) {
    for (int row = 0; row < kTileRows; ++row)
      store_unaligned(static_cast<uint8_t*>(target) + row * stride, tiles_[T][row]);
  }
  template <TileProduct Product, int Sums, int Input, int Weights>
  [[gnu::noinline]] void multiply() {
    for (int row = 0; row < kTileRows; ++row) {
      for (int step = 0; step < kTileRows; ++step) {
        I32& sum = tiles_[Sums][row];
        sum = add_products<Product>(splat(tiles_[Input][row][step]), tiles_[Weights][step], sum);
      }
    }
  }

 private:
  template <TileProduct Product>
  static I32 add_products(I32 x, I32 w, I32 sum) {
    if constexpr (Product == TileProduct::kBf16) return as_int(bf16_dot(x, w, as_float(sum)));
    const auto top = [](I32 word, TileProduct unsigned_side) {
      const bool is_unsigned = Product == unsigned_side || Product == TileProduct::kUnsigned;
      return is_unsigned ? shift_right(word, 24) : word >> 24;
    };
    for (int shift = 0; shift < 32; shift += 8) {
      sum += top(x << shift, TileProduct::kUnsignedInput) *
             top(w << shift, TileProduct::kUnsignedWeights);
    }
    return sum;
  }

  I32 tiles_[8][kTileRows] = {};
};

}  // namespace runtime::avx512
