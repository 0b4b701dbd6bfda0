// Matmul for the forms whose rows are one dot product: floats, FP8 and per-channel int8. They are
// read in place by one register tile, for a single row and for many.
#include "kernels/matmul/slabs.h"

namespace runtime::RUNTIME_ISA {
namespace {

// A step multiplies one vector of weights by four bytes of an input row. The defaults here are
// for float weights and float inputs.
template <Form F>
struct FloatSteps {
  static constexpr Form kForm = F;
  static constexpr Encoding kInput = Encoding::kF32;
  static constexpr int kSteps = kBlockColumns;  // in one block
  static constexpr int kInputOffset = 0;
  using Sum = F32;

  static F32 read_scale(const uint8_t* header, ptrdiff_t lane) {
    return F.coding == Coding::kFp8 ? load_floats(header + 4 * lane) * 256 : F32{};
  }
  RUNTIME_INLINE static F32 weights(const uint8_t* block, ptrdiff_t step, ptrdiff_t lane,
                                    F32 scale) {
    if constexpr (F.coding == Coding::kF32)
      return load_floats(block + step * kWordPlane + 4 * lane);
    if constexpr (F.coding == Coding::kF16) return load_f16(block + step * kHalfPlane + 2 * lane);
    if constexpr (F.coding == Coding::kFp8)
      return load_fp8(block + step * kBytePlane + lane) * scale;
    const I32 pair = load_words(block + step / 2 * kWordPlane + 4 * lane);
    return as_float(step % 2 == 0 ? pair << 16 : pair & ~0xffff);
  }
  static void start(F32& sum, const uint8_t* /*row*/) { sum = F32{}; }
  RUNTIME_INLINE static void add(F32& sum, F32 weights, I32 x) {
    sum = multiply_add(weights, as_float(x), sum);
  }
  static F32 finish(F32 sum, const uint8_t* /*row*/, F32 /*scale*/) { return sum; }
};

RUNTIME_INLINE inline I32 word_plane(const uint8_t* block, ptrdiff_t step, ptrdiff_t lane) {
  return load_words(block + step * kWordPlane + 4 * lane);
}

#ifdef RUNTIME_HAS_BF16_DOT
struct Bf16Steps : FloatSteps<forms::kBf16> {
  static constexpr Encoding kInput = Encoding::kBf16;
  static constexpr int kSteps = kBlockColumns / 2;

  RUNTIME_INLINE static I32 weights(const uint8_t* block, ptrdiff_t step, ptrdiff_t lane,
                                    F32 /*scale*/) {
    return word_plane(block, step, lane);
  }
  RUNTIME_INLINE static void add(F32& sum, I32 weights, I32 x) { sum = bf16_dot(weights, x, sum); }
};
#endif

template <class Dot>
struct Int8Steps {
  static constexpr Form kForm = forms::kInt8;
  static constexpr Encoding kInput = Encoding::kQ8Row;
  static constexpr int kSteps = kBlockColumns / 4;
  static constexpr int kInputOffset = kQ8RowCodes;
  using Sum = Dot;

  static F32 read_scale(const uint8_t* header, ptrdiff_t lane) {
    return load_floats(header + 4 * lane);
  }
  RUNTIME_INLINE static I32 weights(const uint8_t* block, ptrdiff_t step, ptrdiff_t lane,
                                    F32 /*scale*/) {
    return word_plane(block, step, lane);
  }
  static void start(Sum& sum, const uint8_t* row) {
    sum.start(splat(load_unaligned<Q8RowHeader>(row).bias));
  }
  RUNTIME_INLINE static void add(Sum& sum, I32 weights, I32 x) { sum.add(weights, x); }
  static F32 finish(const Sum& sum, const uint8_t* row, F32 scale) {
    const auto header = load_unaligned<Q8RowHeader>(row);
    return to_float(sum.finish(splat(header.bias))) * scale * header.scale;
  }
};

// With `prefetch` null the weights are taken to come from memory, and are fetched as a stream.
template <class Steps, int Vectors, int Rows>
[[gnu::noinline]] void multiply_tile(const PanelLayout& layout, const uint8_t* panel,
                                     const uint8_t* const* rows, float* out, ptrdiff_t stride,
                                     Prefetch* prefetch, int lines_per_block) {
  static constexpr Form kForm = Steps::kForm;
  constexpr int kUnrolled = 4;
  const size_t panel_bytes = layout.panel_bytes;
  const ptrdiff_t distance = tuning.stream_distance;
  const auto in_panel = [&](const uint8_t* position, ptrdiff_t v) {
    return position + v / kPanelVectors * panel_bytes;
  };

  typename Steps::Sum sums[Rows][Vectors];
  F32 scales[Vectors] = {};
  for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v)
                                  RUNTIME_INLINE { Steps::start(sums[r][v], rows[r]); });
  ptrdiff_t input = Steps::kInputOffset;
  for (int index = 0; index < layout.blocks; ++index) {
    if (kForm.header_bytes() > 0 &&
        (index == 0 || (index + layout.skipped) % kForm.superblock == 0)) {
      unroll<Vectors>([&]<int V>() RUNTIME_INLINE {
        scales[V] = Steps::read_scale(in_panel(panel, V), V % kPanelVectors * kLanes);
      });
      panel += kForm.header_bytes();
    }
    for (int line = 0; prefetch != nullptr && line < lines_per_block; ++line)
      prefetch_line(*prefetch);
#pragma GCC unroll 1
    for (int step = 0; step < Steps::kSteps; step += kUnrolled) {
      constexpr int kBytes = kForm.block_bytes() / Steps::kSteps * kUnrolled;
      for (int v = 0; prefetch == nullptr && v < Vectors; v += kPanelVectors) {
        prefetch_stream<kBytes>(in_panel(panel, v) + distance);
      }
      unroll<kUnrolled>([&]<int S>() RUNTIME_INLINE {
        for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
          Steps::add(sums[r][v],
                     Steps::weights(in_panel(panel, v), S, v % kPanelVectors * kLanes, scales[v]),
                     splat(load_unaligned<int32_t>(rows[r] + input + ptrdiff_t{4} * S)));
        });
      });
      panel += kBytes;
      input += ptrdiff_t{4} * kUnrolled;
    }
  }
  for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
    store_unaligned(out + r * stride + v * kLanes, Steps::finish(sums[r][v], rows[r], scales[v]));
  });
}

template <class Steps>
void matmul(const Matmul& job) {
  constexpr int kTilePanels = kPlainTile.vectors / kPanelVectors;
  const PanelLayout& layout = *job.layout;
  const size_t tile_bytes = kTilePanels * layout.panel_bytes;
  const int tiles = ceil_div(job.row_count, kPlainTile.rows);
  const auto lines = static_cast<int>(
      ceil_div<size_t>(tile_bytes / kCacheLine, size_t{1} * greater(tiles, 1) * layout.blocks));

  for (ptrdiff_t first = 0; first < job.panel_count; first += kTilePanels) {
    const uint8_t* weights = job.panels + first * layout.panel_bytes;
    const uint8_t* next =
        first + kTilePanels < job.panel_count ? weights + tile_bytes : job.upcoming;
    Prefetch prefetch{next, next + tile_bytes};
    for_each_tile<kPlainTile.rows>(job.row_count, [&]<int Rows>(ptrdiff_t row) RUNTIME_INLINE {
      const auto tile = first + kTilePanels <= job.panel_count
                            ? multiply_tile<Steps, kPlainTile.vectors, Rows>
                            : multiply_tile<Steps, kPanelVectors, Rows>;
      tile(layout, weights, job.rows + row, job.out + row * job.out_stride + first * kPanelRows,
           job.out_stride, tiles > 1 ? &prefetch : nullptr, lines);
    });
  }
}

template <class Steps>
void dequantize(const PanelLayout& layout, const uint8_t* panel, int row, float* out) {
  static constexpr Form kForm = Steps::kForm;
  const int lane = row % kLanes;
  F32 scale{};
  for (int index = 0; index < layout.blocks; ++index, panel += kForm.block_bytes()) {
    if (index == 0 || (index + layout.skipped) % kForm.superblock == 0) {
      scale = Steps::read_scale(panel, row - lane);
      panel += kForm.header_bytes();
    }
    for (int step = 0; step < Steps::kSteps; ++step) {
      const auto value = Steps::weights(panel, step, row - lane, scale)[lane];
      if constexpr (kForm.coding == Coding::kInt8) {
        for (int byte = 0; byte < 4; ++byte)
          *out++ = static_cast<float>((value >> (8 * byte) & 255) - 128) * scale[lane];
      } else {
        *out++ = value;
      }
    }
  }
}

template <class Steps>
void add(Kernels& kernels) {
  // Clang 16 rejects a consteval call whose argument has a dependent type.
  constexpr Form kForm = Steps::kForm;
  constexpr int kIndex = forms::index_of(kForm);
  kernels.forms[kIndex] = {Steps::kInput, matmul<Steps>, dequantize<Steps>, nullptr};
}

}  // namespace

void add_plain_matmuls(Kernels& kernels) {
  using Whole = FloatSteps<forms::kF32>;
  using Halved = FloatSteps<forms::kBf16>;
  kernels.forms[forms::index_of(forms::kF32)] = {
      Encoding::kF32,
      [](const Matmul& job) { job.layout->is_halved ? matmul<Halved>(job) : matmul<Whole>(job); },
      [](const PanelLayout& layout, const uint8_t* panel, int row, float* out) {
        (layout.is_halved ? dequantize<Halved> : dequantize<Whole>)(layout, panel, row, out);
      },
      nullptr};
  add<FloatSteps<forms::kF16>>(kernels);
  add<FloatSteps<forms::kBf16>>(kernels);
  add<FloatSteps<forms::kFp8>>(kernels);
  add<Int8Steps<ByteDot<255>>>(kernels);
#ifdef RUNTIME_HAS_X86_KERNELS
  FormKernels& fp8 = kernels.forms[forms::index_of(forms::kFp8)];
  fp8.exact_matmul = fp8.matmul;
  fp8.matmul = [](const Matmul& job) {
    job.row_count < kMinRoundedRows ? matmul<FloatSteps<forms::kFp8>>(job)
                                    : multiply_fp8_slabs(job);
  };
#endif
}

#ifdef RUNTIME_HAS_VNNI_DOT
void use_vnni_for_int8(Kernels& kernels) { add<Int8Steps<VnniDot>>(kernels); }
#endif

#ifdef RUNTIME_HAS_BF16_DOT
void use_bf16_dot(Kernels& kernels) {
  FormKernels& bf16 = kernels.forms[forms::index_of(forms::kBf16)];
  bf16.input = Bf16Steps::kInput;
  bf16.matmul = matmul<Bf16Steps>;
}
#endif

}  // namespace runtime::RUNTIME_ISA
