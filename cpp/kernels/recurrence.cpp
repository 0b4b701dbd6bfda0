// The gated delta net's convolution and recurrence.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

constexpr int kVectors = 2;
static_assert(kStateStrip % (kVectors * kLanes) == 0);

void convolve(const float* rows, ptrdiff_t stride, const float* weights, int taps, int width,
              float* out) {
  for (int column = 0; column < width; column += kLanes) {
    F32 sum{};
    for (ptrdiff_t tap = 0; tap < taps; ++tap) {
      sum = multiply_add(load_floats(rows + tap * stride + column),
                         load_floats(weights + tap * width + column), sum);
    }
    store_unaligned(out + column, times_sigmoid(sum, sum));
  }
}

// Columns of the state do not interact, so a few of them take all the tokens in turn and stay in
// the first-level cache. One pass writes a token, reads its query and recalls the next token's key.
void update_columns(const DeltaRule& job, ptrdiff_t column) {
  const ptrdiff_t keys = job.key_width;
  const ptrdiff_t stride = 2 * keys + job.value_width;
  float* state = job.state + column / kStateStrip * kStateStrip * keys + column % kStateStrip;

  F32 recalled[kVectors] = {};
  for (ptrdiff_t i = 0; i < keys; ++i) {
    prefetch_stream<kStateStrip * sizeof(float)>(
        reinterpret_cast<const uint8_t*>(state + i * kStateStrip) + stream_distance());
    unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
      recalled[V] = multiply_add(load_floats(state + i * kStateStrip + V * kLanes),
                                 splat(job.rows[keys + i]), recalled[V]);
    });
  }
  for (ptrdiff_t token = 0; token < job.count; ++token) {
    const float* query = job.rows + token * stride;
    const float* key = query + keys;
    const float* next_key = token + 1 < job.count ? key + stride : key;
    const F32 decay = splat(job.decays[token]);
    F32 change[kVectors];
    F32 read[kVectors] = {};
    unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
      const F32 value = load_floats(key + keys + column + V * kLanes);
      change[V] = (value - recalled[V] * decay) * job.rates[token];
      recalled[V] = F32{};
    });
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < keys; ++i) {
      const F32 written = splat(key[i]);
      const F32 asked = splat(query[i]);
      const F32 next = splat(next_key[i]);
      unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
        float* place = state + i * kStateStrip + V * kLanes;
        const F32 x = multiply_add(load_floats(place), decay, written * change[V]);
        store_unaligned(place, x);
        read[V] = multiply_add(x, asked, read[V]);
        recalled[V] = multiply_add(x, next, recalled[V]);
      });
    }
    unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
      store_unaligned(job.out + token * job.value_width + column + V * kLanes, read[V]);
    });
  }
}

void delta_rule(const DeltaRule& shared) {
  const DeltaRule job = shared;
  for (int column = 0; column < job.value_width; column += kVectors * kLanes)
    update_columns(job, column);
}

}  // namespace

void add_recurrence(Kernels& kernels) {
  kernels.convolve = convolve;
  kernels.delta_rule = delta_rule;
}

}  // namespace runtime::RUNTIME_ISA
