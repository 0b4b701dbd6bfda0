// Matmul on AMX tiles. Products with few rows, and everything else in this tier, use the AVX-512
// kernels.
#include "kernels/amx/bf16_tiles.h"
#include "kernels/amx/byte_tiles.h"
#include "kernels/amx/tile_attention.h"

namespace runtime::avx512 {

Kernels make_kernels();
void use_bf16_dot(Kernels&);

namespace {

// For fewer rows the vector kernels are faster.
constexpr int kMinPlainRows = 9;

const Kernels& vector_kernels() {
  static const Kernels kernels = [] {
    Kernels table = make_kernels();
    use_bf16_dot(table);
    return table;
  }();
  return kernels;
}

// A tile loads rows at one stride.
struct StridedRows {
  const uint8_t* data;
  ptrdiff_t stride;
};

// Bytes `offset` to `offset + bytes` of `height` rows, of which `count` exist: in place if they are
// evenly spaced, else gathered into `spare`, which holds `height * (bytes + 128)`.
StridedRows stride_rows(const uint8_t* const* rows, int count, int height, ptrdiff_t offset,
                        ptrdiff_t bytes, uint8_t* spare) {
  bool even = count == height;
  for (int row = 2; even && row < count; ++row)
    even = rows[row] - rows[row - 1] == rows[1] - rows[0];
  if (even) return {rows[0] + offset, rows[1] - rows[0]};
  const ptrdiff_t stride = round_up<ptrdiff_t>(bytes, kCacheLine) | kCacheLine;
  for (int row = 0; row < height; ++row) {
    if (row < count) __builtin_memcpy(spare + row * stride, rows[row] + offset, bytes);
    if (row >= count) __builtin_memset(spare + row * stride, 0, bytes);
  }
  return {spare, stride};
}

// Fetches the caller's next weights evenly over `steps` calls.
class NextPanels {
 public:
  NextPanels(const Matmul& job, size_t steps)
      : range_{job.upcoming, job.upcoming + job.panel_count * job.layout->panel_bytes},
        lines_(static_cast<int>(ceil_div<size_t>(range_.end - range_.next, steps * kCacheLine))) {}

  RUNTIME_INLINE void step() {
    for (int line = 0; line < lines_; ++line) prefetch_line(range_);
  }

 private:
  Prefetch range_;
  int lines_;
};

// The word planes of BF16 and per-channel int8 are already a tile's rows. Whole rows are summed in
// the tiles: two of input rows by two of panels.
template <class Tiles, Form F>
class PlainProducts {
 public:
  static constexpr bool kInt8 = F.coding == Coding::kInt8;
  static constexpr ptrdiff_t kCodes = kInt8 ? kQ8RowCodes : 0;

  static ptrdiff_t row_bytes(const Matmul& job) {
    return ptrdiff_t{job.layout->blocks} * 4 * F.bits;
  }
  static bool fits(const Matmul& job) {
    return row_bytes(job) % kTileRowBytes == 0 &&
           2 * kTileRows * (row_bytes(job) + 128) <= ptrdiff_t{kMatmulScratchBytes};
  }

  static void multiply(const Matmul& job) {
    constexpr auto kProduct = kInt8 ? TileProduct::kUnsignedWeights : TileProduct::kBf16;
    const ptrdiff_t bytes = row_bytes(job);
    [[maybe_unused]] const typename Tiles::Configured configured;
    Tiles tiles;
    NextPanels lookahead(job, bytes / kTileRowBytes * ceil_div(job.panel_count, 2) *
                                  ceil_div(job.row_count, 2 * kTileRows));
    for (int row = 0; row < job.row_count; row += 2 * kTileRows) {
      const int rows = lesser(2 * kTileRows, job.row_count - row);
      const StridedRows input =
          stride_rows(job.rows + row, rows, 2 * kTileRows, kCodes, bytes, job.scratch);
      for (int panel = 0; panel < job.panel_count; panel += 2) {
        const int panels[] = {panel,
                              lesser(panel + 1, job.panel_count - 1)};  // an odd last one, twice
        unroll<4>([&]<int T>() RUNTIME_INLINE { tiles.template zero<T>(); });
        for (ptrdiff_t at = 0; at < bytes; at += kTileRowBytes) {
          lookahead.step();
          unroll<4>([&]<int T>() RUNTIME_INLINE {
            if constexpr (T % 2 == 0)
              tiles.template load<4 + T / 2>(input.data + T / 2 * kTileRows * input.stride + at,
                                             input.stride);
            if constexpr (T < 2)
              tiles.template load<6 + T>(
                  start_of(job, panels[T]) + F.header_bytes() + at * kPanelRows, kTileRowBytes);
            tiles.template multiply<kProduct, T, 4 + T / 2, 6 + T % 2>();
          });
        }
        unroll<4>([&]<int T>() RUNTIME_INLINE {
          I32 sums[kTileRows];
          tiles.template store<T>(sums, kTileRowBytes);
          finish(job, sums, row + T / 2 * kTileRows, panels[T % 2]);
        });
      }
    }
  }

 private:
  static const uint8_t* start_of(const Matmul& job, int panel) {
    return job.panels + panel * job.layout->panel_bytes;
  }

  static void finish(const Matmul& job, const I32 (&sums)[kTileRows], int first_row, int panel) {
    for (int row = first_row; row < lesser(first_row + kTileRows, job.row_count); ++row) {
      F32 result = as_float(sums[row - first_row]);
      if constexpr (kInt8) {
        const auto header = load_unaligned<Q8RowHeader>(job.rows[row]);
        result = to_float(as_int(result) + header.bias) * load_floats(start_of(job, panel)) *
                 header.scale;
      }
      store_unaligned(job.out + row * job.out_stride + ptrdiff_t{panel} * kPanelRows, result);
    }
  }
};

template <class Tiles, int Index>
void plain_matmul(const Matmul& job) {
  using Products = PlainProducts<Tiles, forms::kAll[Index]>;
  job.row_count >= kMinPlainRows&& Products::fits(job) ? Products::multiply(job)
                                                       : vector_kernels().forms[Index].matmul(job);
}

template <class Tiles, class Products, class Converter, int Index>
void converted_matmul(const Matmul& job) {
  const FormKernels& vectors = vector_kernels().forms[Index];
  if (job.row_count < kMinRoundedRows) return vectors.matmul(job);
  [[maybe_unused]] const typename Tiles::Configured configured;
  Products::template multiply<Converter>(
      job, {job.layout, vectors.unpack, reach_of(forms::kAll[Index])});
}

template <class Tiles, int Index>
void use_converted_tiles(FormKernels& form) {
  static constexpr Form kForm = forms::kAll[Index];
  const auto use = [&]<template <class> class Arithmetic, class Rows, class Converter>() {
    form.matmul = converted_matmul<Tiles, TileProducts<Arithmetic<Tiles>, Rows>, Converter, Index>;
    form.convert = convert_ahead<Rows, kMinRoundedRows>;
  };
  if constexpr (kForm.is_plain()) {
    use.template operator()<Bf16Arithmetic, Bf16Rows<Encoding::kF32>, Fp8ToBf16>();
  } else if constexpr (constexpr Codes kCodes = unpacked_codes(kForm); rounds_to_bytes(kForm)) {
    use.template operator()<ByteArithmetic, ByteRows<0>, WeightsToBytes<kCodes>>();
  } else {
    use.template operator()<Bf16Arithmetic, Bf16Rows<Encoding::kQ8>, WeightsToBf16<kCodes>>();
  }
}

template <class Tiles>
void attend(const Attend& job, Prefetch& prefetch) {
  TileAttention<Tiles>::takes(job) ? TileAttention<Tiles>::attend(job, prefetch)
                                   : vector_kernels().attend(job, prefetch);
}

template <class Tiles>
double multiply_in_tiles(int rounds) {
  [[maybe_unused]] const typename Tiles::Configured configured;
  Tiles tiles;
  rounds /= 16;
  for (int round = 0; round < rounds; ++round) {
    unroll<4>([&]<int T>() RUNTIME_INLINE {
      tiles.template multiply<TileProduct::kUnsignedWeights, T, 4 + T / 2, 6 + T % 2>();
    });
  }
  return 4.0 * 2 * kTileRows * kPanelRows * kTileRowBytes * rounds;
}

template <class Tiles>
Kernels make_table(const char* name) {
  Kernels kernels = vector_kernels();
  kernels.name = name;
  kernels.attend = attend<Tiles>;
  kernels.multiply_in_registers = multiply_in_tiles<Tiles>;
  unroll<forms::kCount>([&]<int I>() {
    constexpr Form kForm = forms::kAll[I];
    FormKernels& form = kernels.forms[I];
    if constexpr (kForm == forms::kBf16 || kForm == forms::kInt8) {
      form.matmul = plain_matmul<Tiles, I>;
      form.uses_tiles = true;
    } else if constexpr (!kForm.is_plain() || kForm == forms::kFp8) {
      use_converted_tiles<Tiles, I>(form);
      form.uses_tiles = true;
    }
  });
  return kernels;
}

}  // namespace

Kernels make_amx_kernels(bool in_software) {
  return in_software ? make_table<ModelTiles>("amx-model") : make_table<HardwareTiles>("amx");
}

}  // namespace runtime::avx512
