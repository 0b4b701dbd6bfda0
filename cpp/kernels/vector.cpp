// Kernels over one row of activations.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

struct WholeVector {
  F32 load(const float* source) const { return load_floats(source); }
  void store(float* target, F32 x) const { store_unaligned(target, x); }
};

struct PartVector {
  size_t bytes;

  F32 load(const float* source) const {
    F32 x{};
    __builtin_memcpy(&x, source, bytes);
    return x;
  }
  void store(float* target, F32 x) const { __builtin_memcpy(target, &x, bytes); }
};

// Calls `body(first, access)` for each vector of `count` floats, the last one maybe in part.
template <class Body>
RUNTIME_INLINE inline void for_each_vector(int count, Body&& body) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, WholeVector{});
  if (first < count) body(first, PartVector{(count - first) * sizeof(float)});
}

void scale(const float* x, float factor, int count, float* out) {
  for_each_vector(count, [&](int i, auto at) { at.store(out + i, at.load(x + i) * factor); });
}

void scale_each(float* x, const float* factors, int count) {
  for_each_vector(count,
                  [&](int i, auto at) { at.store(x + i, at.load(x + i) * at.load(factors + i)); });
}

void add_scaled(const float* x, float factor, int count, float* sum) {
  for_each_vector(count, [&](int i, auto at) {
    at.store(sum + i, multiply_add(at.load(x + i), splat(factor), at.load(sum + i)));
  });
}

void mix(const float* const* rows, const float* weights, int row_count, int count, float* out) {
  constexpr int kVectors = 4;
  const auto sum = [&]<int Vectors>(int first, auto at) RUNTIME_INLINE {
    F32 sums[Vectors] = {};
    for (int row = 0; row < row_count; ++row) {
      unroll<Vectors>([&]<int V>() RUNTIME_INLINE {
        const F32 x = at.load(rows[row] + first + V * kLanes);
        sums[V] = multiply_add(x, splat(weights[row]), sums[V]);
      });
    }
    unroll<Vectors>([&]<int V>() RUNTIME_INLINE { at.store(out + first + V * kLanes, sums[V]); });
  };
  int done = 0;
  for (; done + kVectors * kLanes <= count; done += kVectors * kLanes)
    sum.operator()<kVectors>(done, WholeVector{});
  for_each_vector(count - done, [&](int i, auto at) { sum.operator()<1>(done + i, at); });
}

float dot(const float* x, const float* y, int count) {
  F32 sum{};
  for_each_vector(count, [&](int i, auto at) { sum += at.load(x + i) * at.load(y + i); });
  return lane_sum(sum)[0];
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  F32 squares{};
  for_each_vector(count, [&](int i, auto at) { squares += at.load(x + i) * at.load(x + i); });
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares)[0] / static_cast<float>(count) + eps);
  for_each_vector(count, [&](int i, auto at) {
    at.store(out + i, at.load(x + i) * factor * at.load(weight + i));
  });
}

void silu_multiply(float* gate, const float* up, int count) {
  for_each_vector(count, [&](int i, auto at) {
    const F32 x = at.load(gate + i);
    at.store(gate + i, times_sigmoid(x * at.load(up + i), x));
  });
}

// cap * tanh(x / cap). Near 0 it is a series, since the quotient cancels there.
F32 soft_cap(F32 x, float cap) {
  const F32 z = x * (1 / cap);
  const F32 square = z * z;
  F32 series = splat(62.0F / 2835);
  series = multiply_add(series, square, splat(-17.0F / 315));
  series = multiply_add(series, square, splat(2.0F / 15));
  series = multiply_add(series, square, splat(-1.0F / 3));
  series = multiply_add(series, square, splat(1.0F));
  return square < 0.0625F ? x * series : times_sigmoid(splat(2 * cap), z + z) - cap;
}

void soft_cap_each(float* x, float cap, int count) {
  for_each_vector(count, [&](int i, auto at) { at.store(x + i, soft_cap(at.load(x + i), cap)); });
}

// x times the share of it that `gate` lets through. GELU is its usual approximation by tanh.
RUNTIME_INLINE inline F32 let_through(F32 x, F32 gate, GateFunction function) {
  if (function == GateFunction::kRelu) return gate <= 0.0F ? F32{} : x;
  if (function == GateFunction::kGelu)
    gate *= multiply_add(gate * gate, splat(0.0713548163F), splat(1.59576912F));
  return times_sigmoid(x, gate);
}

void glu(float* gate, const float* up, const Glu& shared, int count) {
  const Glu rule = shared;
  const F32 limit = splat(rule.limit > 0 ? rule.limit : __builtin_inff());
  for_each_vector(count, [&](int i, auto at) RUNTIME_INLINE {
    const F32 x = rule.limits_result ? at.load(gate + i) : min(limit, at.load(gate + i));
    F32 y = min(limit, max(-limit, at.load(up + i)));
    y = (rule.up_cap > 0 ? soft_cap(y, rule.up_cap) : y) + rule.shift;
    const F32 capped = rule.gate_cap > 0 ? soft_cap(x, rule.gate_cap) : x;
    const F32 opened =
        let_through(rule.limits_result ? capped : capped * y, x * rule.slope, rule.function);
    at.store(gate + i, rule.limits_result ? min(limit, opened) * y : opened);
  });
}

void sigmoid_multiply(float* x, const float* gate, int count) {
  for_each_vector(count, [&](int i, auto at) {
    at.store(x + i, times_sigmoid(at.load(x + i), at.load(gate + i)));
  });
}

void rotate(float* x, const float* cos_sin, int width, Pairing pairing) {
  const auto turn = [&](int i, auto at, F32 value, F32 partner) {
    at.store(x + i,
             multiply_add(partner, at.load(cos_sin + width + i), value * at.load(cos_sin + i)));
  };
  if (pairing == Pairing::kAdjacent) {
    for_each_vector(
        width, [&](int i, auto at) { turn(i, at, at.load(x + i), swap_lanes<1>(at.load(x + i))); });
    return;
  }
  const int half = width / 2;
  for_each_vector(half, [&](int i, auto at) {
    const F32 first = at.load(x + i);
    const F32 second = at.load(x + half + i);
    turn(i, at, first, second);
    turn(half + i, at, second, first);
  });
}

void encode_f32(const float* x, int count, uint8_t* out) {
  for (int i = 0; i < count; i += kLanes)
    store_unaligned(out + i * sizeof(float), load_floats(x + i));
}

void encode_bf16(const float* x, int count, uint8_t* out) {
  for (int i = 0; i < count; i += kLanes)
    store_u16(out + i * sizeof(uint16_t), to_bf16(load_floats(x + i)));
}

void encode_q8(const float* x, int count, uint8_t* out) {
  auto* block = reinterpret_cast<Q8Block*>(out);
  for (int i = 0; i < count; i += kBlockColumns, ++block) {
    I32 codes[kBlockVectors];
    const float scale = quantize_block(x + i, reinterpret_cast<uint8_t*>(block->codes), codes);
    // Both halves' sums fit 16 bits, so they cross the lanes together.
    I32 halves{};

#pragma GCC unroll 4
    for (int v = 0; v < kBlockVectors / 2; ++v)
      halves += codes[v] + (codes[v + kBlockVectors / 2] << 16);
    const int32_t both = lane_sum(halves)[0];
    const int32_t first = static_cast<int16_t>(both);
    const int32_t total = first + ((both - first) >> 16);
    block->scale = scale;
    block->bias = -128 * total;
    block->first_half_bias = -128 * first;
    block->sum = scale * static_cast<float>(total);

    const F32 inverse = splat(scale > 1e-30F / 127 ? 16 / scale : 0);
    const auto rest = [&](ptrdiff_t v) RUNTIME_INLINE {
      const F32 sixteenths = load_floats(x + i + v * kLanes) * inverse;
      return round_to_int(
          min(multiply_subtract(to_float(codes[v]), splat(16.0F), sixteenths), splat(7.0F)));
    };
    // Each nibble is raised by 8, and the byte then taken as signed.
    I32 pairs[kBlockVectors / 2];
    unroll<kBlockVectors / 2>([&]<int V>() RUNTIME_INLINE {
      pairs[V] = (rest(V) + (rest(V + kBlockVectors / 2) << 4) + 0x88) << 24 >> 24;
    });
    store_bytes(block->rests, pairs);
  }
}

void encode_q8_row(const float* x, int count, uint8_t* out) {
  const float limit = largest_magnitude(x, count);
  const F32 inverse = splat(limit > 1e-30F ? 127 / limit : 0);
  I32 total{};
  for (int i = 0; i < count; i += kLanes) {
    const I32 codes = round_to_int(load_floats(x + i) * inverse);
    store_i8(out + kQ8RowCodes + i, codes);
    total += codes;
  }
  store_unaligned(out, Q8RowHeader{limit / 127, (lane_sum(total) * -128)[0]});
}

}  // namespace

void add_vector_kernels(Kernels& kernels) {
  kernels.encode[static_cast<int>(Encoding::kF32)] = encode_f32;
  kernels.encode[static_cast<int>(Encoding::kBf16)] = encode_bf16;
  kernels.encode[static_cast<int>(Encoding::kQ8)] = encode_q8;
  kernels.encode[static_cast<int>(Encoding::kQ8Row)] = encode_q8_row;
  kernels.scale = scale;
  kernels.scale_each = scale_each;
  kernels.add_scaled = add_scaled;
  kernels.mix = mix;
  kernels.dot = dot;
  kernels.rms_norm = rms_norm;
  kernels.silu_multiply = silu_multiply;
  kernels.glu = glu;
  kernels.soft_cap = soft_cap_each;
  kernels.sigmoid_multiply = sigmoid_multiply;
  kernels.rotate = rotate;
}

}  // namespace runtime::RUNTIME_ISA
