// The single-threaded kernels of one instruction set. Plain data only: every set includes this.
#pragma once

#include <cstddef>
#include <cstdint>

#include "quant/forms.h"

namespace runtime {

// How a matmul wants its input rows. All are padded with zeros to a multiple of 32 columns.
enum class Encoding : uint8_t {
  kF32,
  kBf16,
  kQ8,     // Q8Blocks
  kQ8Row,  // a Q8RowHeader, then codes under that one scale; encoded a whole row at a time
};
inline constexpr int kEncodingCount = 4;

struct Q8Block {
  int8_t codes[kBlockColumns];
  float scale;
  // -128 * the sum of the codes. Unsigned weights' dot products start here, to remove their zero.
  int32_t bias;
  int32_t first_half_bias;
  float sum;  // scale * the sum of the codes, for weights with a minimum
  // What rounding left, in sixteenths of a step, plus 8: the first half's in the low nibbles. A
  // kernel that rounds again under a wider scale adds these first, or both errors would count.
  uint8_t rests[kBlockColumns / 2];
};

struct Q8RowHeader {
  float scale;
  int32_t bias;
};
inline constexpr int kQ8RowCodes = 64;  // where the codes start

inline constexpr size_t kMatmulScratchBytes = size_t{640} << 10;
// A product whose rows come converted leaves the rest of its scratch alone.
inline constexpr size_t kConvertedMatmulBytes = size_t{128} << 10;

// Memory to fetch into the cache, a little at a time, during arithmetic.
struct Prefetch {
  const uint8_t* next;
  const uint8_t* end;
  const Prefetch* later = nullptr;
};

// out[r][16p + i] = rows[r] · (row i of panel p)
struct Matmul {
  const PanelLayout* layout;
  const uint8_t* panels;
  int panel_count;
  const uint8_t* const* rows;
  int row_count;
  float* out;
  ptrdiff_t out_stride;
  uint8_t* scratch;
  const uint8_t* upcoming;  // panels that the caller will probably multiply next
  // What FormKernels::convert made of the rows, which are then not read; and the next product's.
  const uint8_t* converted = nullptr;
  Prefetch upcoming_rows{};
};

// Writes blocks `from` to `to` of a panel as UnpackedBlocks, `stride` of those apart.
using Unpack = void (*)(const PanelLayout&, const uint8_t* panel, int from, int to, void* target,
                        ptrdiff_t stride);

struct FormKernels {
  Encoding input;
  void (*matmul)(const Matmul&);
  // Writes every block of one of the panel's rows.
  void (*dequantize)(const PanelLayout&, const uint8_t* panel, int row, float* out);
  Unpack unpack;  // null for plain forms
  bool uses_tiles = false;
  // Where `matmul` rounds a product of many rows otherwise than one of few, a kernel that does not.
  void (*exact_matmul)(const Matmul&) = nullptr;
  // Does once what `matmul` would do to these rows at every call. Returns the bytes written: none
  // if it reads so few rows as they are, or if `room` is too little.
  size_t (*convert)(const uint8_t* const* rows, int count, int blocks, uint8_t* target,
                    size_t room) = nullptr;
  // Only forms with a usual type have these. The product takes one Q8 row, and has `matmul`'s bits.
  PackUsual pack = nullptr;
  void (*multiply_stored)(const StoredPanel&, const PanelLayout&, const uint8_t* row,
                          float* out) = nullptr;
};

// Cached rows are a multiple of 32 values long. kQ8 is 32 signed codes, then a half scale.
// kI16 is a float scale, then the whole row in `attend`'s fixed point, for rows that are gathered.
// kFixed pages are not rows but what `attend` reads, so they need no CacheKernels.
enum class CacheType : uint8_t { kF32, kF16, kQ8, kI16, kFixed };
inline constexpr int kCacheTypeCount = 4;
inline constexpr int kI16Codes = 4;  // where the codes start

// Tokens in a cache page, which is also the block of keys that attention works on.
inline constexpr int kPageTokens = 64;
// Value columns that attention sums at a time.
inline constexpr int kValueStrip = 64;

// Up to a page of rows, from `column`. The rest of the page must be readable.
struct CachedRows {
  const uint8_t* data;
  ptrdiff_t stride;
  int count;
  int width;
  int column = 0;
};

struct CacheKernels {
  void (*write)(const float* values, int width, uint8_t* row);
  void (*read)(const uint8_t* row, int width, float* values);
  // Floats as [width][64 keys], for Kernels::to_fixed_point_keys.
  void (*pack_keys)(const CachedRows&, float* keys, Prefetch&);
  // 64 scales, then fixed point as [width / 64][32 pairs of keys][64].
  void (*pack_values)(const CachedRows&, float* values, Prefetch&);
};

// A query's softmax over some keys is a row of floats: the weighted sum of values, padded to a
// multiple of 64, then a further 16 that begin with an exponent and the sum of weights. A weight is
// 2^(score - exponent). The exponent is whole and near the largest score, so rescaling is exact.
inline constexpr int kSoftmaxTail = 16;
inline constexpr float kNoScore = -1e30F;

// Pushes each query's softmax over one page of packed keys and values on a stack, and then merges
// the top into the level below, `merges` times. At a query's last page, all is merged into level 0.
//
// Both products are in 16-bit fixed point, which is twice as fast as floats and about as exact as
// the cache's halves. Each query, key and value is scaled to a length of kFixedLength, and a page's
// weights to that sum, so no dot product can overflow.
inline constexpr float kFixedLength = 32000;
struct Attend {
  const float* queries;  // fixed-point rows `key_width` floats apart
  const int* positions;  // never falling; a query sees the keys up to its own position
  int query_count;
  const float* keys;
  const float* values;
  int first_position;
  int key_width;
  int value_width;   // a multiple of 64
  int window;        // a query sees only this many keys, its own included
  float* softmaxes;  // [level][query]
  int depth;         // the levels in use
  int merges;
  // If set, 64 readable kI16 rows that are used where they lie, with their values from
  // `value_column`. `keys` and `values` then hold nothing but the scales.
  const uint8_t* const* rows = nullptr;
  int value_column = 0;
};

// Keys that an indexer scores at a time, at least.
inline constexpr int kScoredKeys = 16;

// Scores part of a page of packed keys for each run of `heads` queries: the sum of their products,
// each times its query's scale. A rank is a whole number above the lowest that sorts as its score
// does.
struct ScoreKeys {
  const float* queries;  // as in Attend
  int query_count;
  int heads;
  const float* keys;  // from a multiple of kScoredKeys in their page
  int key_count;
  int key_width;
  bool relu;       // of each product, before its scale
  int32_t* ranks;  // [run][64]
};

// Value columns of a delta net's matrix that are stored together: [strip][key][column].
inline constexpr int kStateStrip = 32;

// What sets some of a recurrence's tokens apart.
struct Draft {
  int replayed = 0;        // the first, whose results are not wanted
  int drafted = 0;         // the last, which leave the state as it is
  float* spare = nullptr;  // room for them to run on: one strip of the state
};

// For each token in turn: state = decay * state; state += key ⊗ rate * (value - key · state);
// out = query · state. Both widths are multiples of 32.
struct DeltaRule {
  const float* rows;  // each token's query, key and value
  const float* decays;
  const float* rates;
  int count;
  int key_width;
  int value_width;
  float* state;
  float* out;
  bool by_channel = false;  // `decays` has what Kernels::channel_decays gives for each token
  Draft draft{};
  const float* upcoming = nullptr;  // the state that the caller will probably pass next
};

// log(decay) = scale * softplus(logit), or with a bound, bound * sigmoid(-scale * logit).
struct DecayRule {
  float scale;
  float bound;  // below 0, or 0 for none
};
// So that no decay is subnormal, which is slow.
inline constexpr float kMinLogDecay = -60;

// For each token in turn: state = decay * state + key ⊗ step * value;
// out = query · state + skip * value. The widths and the state are as in DeltaRule.
struct SelectiveScan {
  const float* rows;  // each token's query, key and value
  ptrdiff_t stride;
  const float* decays;
  const float* steps;
  float skip;
  int count;
  int key_width;
  int value_width;
  float* state;
  float* out;
  Draft draft{};
};

enum class GateFunction : uint8_t { kSilu, kGelu, kRelu };

// The fields of runtime.graph.ops.Glu. A limit or a cap of 0 is none.
struct Glu {
  float slope = 1;
  float limit = 0;
  float shift = 0;
  float gate_cap = 0;
  float up_cap = 0;
  GateFunction function = GateFunction::kSilu;
  bool limits_result = false;
};

enum class Pairing : uint8_t { kAdjacent, kHalf };

struct Kernels {
  const char* name;
  FormKernels forms[forms::kCount];
  CacheKernels cache[kCacheTypeCount];

  // In place: fixed point in the first half, then the scales, a row's times `factor`.
  void (*to_fixed_point_row)(float* row, int width, float factor);
  void (*to_fixed_point_keys)(float* keys, int width);
  void (*attend)(const Attend&, Prefetch&);
  // Joins `count` pairs of softmaxes. `total` may be either of the two.
  void (*merge_softmaxes)(const float* earlier, const float* later, int count, int value_width,
                          float* total);

  // Pack the first `count` of 64 kI16 rows for `attend`. The others must be readable.
  void (*gather_keys)(const uint8_t* const* rows, int count, int width, float* keys);
  void (*gather_values)(const uint8_t* const* rows, int count, int column, int width,
                        float* values);
  void (*score_keys)(const ScoreKeys&, Prefetch&);
  int (*count_above)(const int32_t* ranks, int count, int32_t bound);
  int32_t (*highest_rank)(const int32_t* ranks, int count);
  // Adds a row to an online softmax in each of `width` channels, a multiple of 32. `pool` holds
  // their weighted sums, then their sums of weights, then their largest logits.
  void (*pool_row)(const float* values, const float* logits, int width, float* pool);

  // out = silu(the sum of `taps` rows, each times its own row of weights, plus any bias)
  void (*convolve)(const float* rows, ptrdiff_t stride, const float* weights, const float* bias,
                   int taps, int width, float* out);
  void (*selective_scan)(const SelectiveScan&);
  void (*delta_rule)(const DeltaRule&);
  // `width` decays from logits + biases, and then the key times them.
  void (*channel_decays)(const float* logits, const float* biases, DecayRule, const float* key,
                         int width, float* out);

  // `count` is a multiple of 32.
  void (*encode[kEncodingCount])(const float* x, int count, uint8_t* out);
  void (*scale)(const float* x, float factor, int count, float* out);
  void (*scale_each)(float* x, const float* factors, int count);
  void (*add_scaled)(const float* x, float factor, int count, float* sum);
  // out = the sum of rows[i] * weights[i]
  void (*mix)(const float* const* rows, const float* weights, int row_count, int count, float* out);
  float (*dot)(const float* x, const float* y, int count);
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  // gate = silu(gate) * up
  void (*silu_multiply)(float* gate, const float* up, int count);
  // Leaves the result in `gate`.
  void (*glu)(float* gate, const float* up, const Glu&, int count);
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float* x, float cap, int count);
  // x = x * sigmoid(gate)
  void (*sigmoid_multiply)(float* x, const float* gate, int count);
  // `cos_sin` holds the cosine for each of the `width` values, then the sine that its partner adds.
  void (*rotate)(float* x, const float* cos_sin, int width, Pairing);

  // For measuring the machine: returns a checksum, and the operations done.
  int32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams, int distance);
  double (*multiply_in_registers)(int rounds);
};

}  // namespace runtime
