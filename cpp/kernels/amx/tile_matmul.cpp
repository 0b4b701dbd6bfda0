// Matmul on AMX tiles. A panel's word planes are already a tile's rows. Products with few rows, and
// everything else in this tier, use the AVX-512 kernels.
#include "kernels/isa/amx.h"
#include "kernels/unpacked_block.h"

namespace runtime::avx512 {

Kernels make_kernels();
void use_bf16_dot(Kernels&);

namespace {

constexpr int kFewestRows = 9;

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
class Lookahead {
 public:
  Lookahead(const Matmul& job, size_t steps)
      : range_{job.upcoming, job.upcoming + job.panel_count * job.layout->panel_bytes},
        lines_(static_cast<int>(ceil_div<size_t>(range_.end - range_.next, steps * kCacheLine))) {}

  RUNTIME_INLINE void step() {
    for (int line = 0; line < lines_; ++line) prefetch_line(range_);
  }

 private:
  Prefetch range_;
  int lines_;
};

// Scales interrupt the sums every 32 or 16 columns, so the tiles make one group's integer products
// while the vector units scale an earlier one's. The terms are those of the AVX-512 GEMM, in the
// same order: the two tiers agree to the bit.
template <class Tiles, Codes C>
class BlockProducts {
 public:
  using Block = UnpackedBlock<C>;

  BlockProducts(Tiles& tiles, const Block* weights, const StridedRows& input, int blocks)
      : tiles_(tiles), weights_(weights), input_(input), groups_(blocks * C.groups()) {}

  RUNTIME_INLINE void add_to(F32 (&sums)[kTileRows], Lookahead& lookahead) {
    // Group g is multiplied two turns before it is scaled, and stored one turn before.
    for (int first = 0; first < groups_ + 2; first += 2) {
      if (first < groups_) lookahead.step();
      unroll<2>([&]<int Turn>() RUNTIME_INLINE {
        const int group = first + Turn;
        if (group < groups_) multiply<Turn>(group);
        if (group >= 1 && group <= groups_) tiles_.template store<1 - Turn>(products_[1 - Turn]);
        if (group >= 2 && group < groups_ + 2) scale<Turn>(group - 2, sums);
      });
    }
  }

 private:
  template <int Turn>
  RUNTIME_INLINE void multiply(int group) {
    constexpr ptrdiff_t kColumn = ptrdiff_t{Turn % C.groups()} * C.group;
    const ptrdiff_t block = group / C.groups();
    tiles_.template zero<Turn>();
    tiles_.template load<4 + Turn>(input_.data + block * sizeof(Q8Block) + kColumn, input_.stride);
    tiles_.template load<6 + Turn>(&weights_[block].steps[kColumn / 4], kTileRowBytes);
    tiles_.template multiply<TileProduct::kSignedBytes, Turn, 4 + Turn, 6 + Turn>();
  }

  template <int Turn>
  RUNTIME_INLINE void scale(int group, F32 (&sums)[kTileRows]) const {
    constexpr int kGroup = Turn % C.groups();
    const ptrdiff_t block = group / C.groups();
    const Block& weights = weights_[block];
    const uint8_t* row = input_.data + block * sizeof(Q8Block);
    unroll<kTileRows>([&]<int R>() RUNTIME_INLINE {
      sums[R] = add_group<C, kGroup>(products_[Turn][R], weights,
                                     *reinterpret_cast<const Q8Block*>(row), sums[R]);
      row += input_.stride;
    });
  }

  I32 products_[2][kTileRows];
  Tiles& tiles_;
  const Block* weights_;
  StridedRows input_;
  int groups_;
};

template <Codes C>
void unpack_signed(const Matmul& job, Unpack unpack, ptrdiff_t panel, int from, int to,
                   UnpackedBlock<C>* target) {
  unpack(*job.layout, job.panels + panel * job.layout->panel_bytes, from, to, target, 1);
  for (int block = 0; C.zero == 128 && block < to - from; ++block) {
    for (I32& codes : target[block].steps) codes ^= ~0x7f7f7f7f;
  }
}

template <class Tiles, Codes C>
[[gnu::noinline]] void multiply_blocks(const Matmul& job, Unpack unpack) {
  constexpr ptrdiff_t kSlabPanels = 8;
  constexpr int kSlabBlocks = 64;
  constexpr size_t kSlabBytes = sizeof(UnpackedBlock<C>) * kSlabPanels * kSlabBlocks;
  static_assert(kSlabBytes + kTileRows * (kSlabBlocks * sizeof(Q8Block) + 128) <=
                kMatmulScratchBytes);
  auto* slab = reinterpret_cast<UnpackedBlock<C>*>(job.scratch);
  const int blocks = job.layout->blocks;
  Tiles tiles{TileConfig(C.group)};
  Lookahead lookahead(job, ceil_div(blocks * C.groups(), 2) * job.panel_count *
                               ceil_div<size_t>(job.row_count, kTileRows));

  for (ptrdiff_t first = 0; first < job.panel_count; first += kSlabPanels) {
    const ptrdiff_t panels = lesser(kSlabPanels, job.panel_count - first);
    for (int from = 0; from < blocks; from += kSlabBlocks) {
      const int count = lesser(kSlabBlocks, blocks - from);
      for (ptrdiff_t p = 0; p < panels; ++p)
        unpack_signed(job, unpack, first + p, from, from + count, slab + p * count);
      for (int row = 0; row < job.row_count; row += kTileRows) {
        const int rows = lesser(kTileRows, job.row_count - row);
        const StridedRows input =
            stride_rows(job.rows + row, rows, kTileRows, from * ptrdiff_t{sizeof(Q8Block)},
                        count * ptrdiff_t{sizeof(Q8Block)}, job.scratch + kSlabBytes);
        for (ptrdiff_t p = 0; p < panels; ++p) {
          float* out = job.out + row * job.out_stride + (first + p) * kPanelRows;
          F32 sums[kTileRows];
          unroll<kTileRows>([&]<int R>() RUNTIME_INLINE {
            sums[R] = from > 0 && R < rows ? load_floats(out + R * job.out_stride) : F32{};
          });
          BlockProducts<Tiles, C>(tiles, slab + p * count, input, count).add_to(sums, lookahead);
          unroll<kTileRows>([&]<int R>() RUNTIME_INLINE {
            if (R < rows) store_unaligned(out + R * job.out_stride, sums[R]);
          });
        }
      }
    }
  }
}

// BF16 and per-channel int8 sum whole rows in the tiles: two of input rows by two of panels.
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
    Tiles tiles{TileConfig(kTileRowBytes)};
    Lookahead lookahead(job, bytes / kTileRowBytes * ceil_div(job.panel_count, 2) *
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
          tiles.template store<T>(sums);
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
void matmul(const Matmul& job) {
  static constexpr Form kForm = forms::kAll[Index];
  const FormKernels& vectors = vector_kernels().forms[Index];
  if (job.row_count < kFewestRows) return vectors.matmul(job);
  if constexpr (kForm.is_plain()) {
    using Products = PlainProducts<Tiles, kForm>;
    Products::fits(job) ? Products::multiply(job) : vectors.matmul(job);
  } else {
    multiply_blocks<Tiles, unpacked_codes(kForm)>(job, vectors.unpack);
  }
}

template <class Tiles>
double multiply_in_tiles(int rounds) {
  Tiles tiles{TileConfig(kTileRowBytes)};
  rounds /= 16;
  for (int round = 0; round < rounds; ++round) {
    unroll<4>([&]<int T>() RUNTIME_INLINE {
      tiles.template multiply<TileProduct::kSignedBytes, T, 4 + T / 2, 6 + T % 2>();
    });
  }
  return 4.0 * 2 * kTileRows * kPanelRows * kTileRowBytes * rounds;
}

template <class Tiles>
Kernels make_table(const char* name) {
  Kernels kernels = vector_kernels();
  kernels.name = name;
  kernels.multiply_in_registers = multiply_in_tiles<Tiles>;
  unroll<forms::kCount>([&]<int I>() {
    constexpr Form kForm = forms::kAll[I];
    if constexpr (!kForm.is_plain() || kForm == forms::kBf16 || kForm == forms::kInt8) {
      kernels.forms[I].matmul = matmul<Tiles, I>;
      kernels.forms[I].uses_tiles = true;
    }
  });
  return kernels;
}

}  // namespace

Kernels make_amx_kernels(bool in_software) {
  return in_software ? make_table<ModelTiles>("amx-model") : make_table<HardwareTiles>("amx");
}

}  // namespace runtime::avx512
