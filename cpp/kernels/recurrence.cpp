// The convolution and the recurrences of the gated delta net and of Mamba-2.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

constexpr int kVectors = lesser(kStateStrip / kLanes, 4);
constexpr int kColumns = kVectors * kLanes;  // of a state, which take all the tokens in turn

void convolve(const float* rows, ptrdiff_t stride, const float* weights, const float* bias,
              int taps, int width, float* out) {
  for (int column = 0; column < width; column += kLanes) {
    F32 sum = bias != nullptr ? load_floats(bias + column) : F32{};
    for (ptrdiff_t tap = 0; tap < taps; ++tap) {
      sum = multiply_add(load_floats(rows + tap * stride + column),
                         load_floats(weights + tap * width + column), sum);
    }
    store_unaligned(out + column, times_sigmoid(sum, sum));
  }
}

constexpr float kLog2OfE = 1.44269504F;

// log(1 + e) = 2 * atanh(e / (2 + e)), whose argument is at most a third here.
F32 softplus(F32 x) {
  const F32 small = power_of_two(min(x, -x) * kLog2OfE);
  const F32 s = small / (2.0F + small);
  F32 series = splat(2.0F / 13);
#pragma GCC unroll 6
  for (int power = 11; power > 0; power -= 2)
    series = multiply_add(series, s * s, splat(2.0F / static_cast<float>(power)));
  return multiply_add(series, s, max(F32{}, x));
}

void channel_decays(const float* logits, const float* biases, DecayRule rule, const float* key,
                    int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const F32 x = load_floats(logits + i) + load_floats(biases + i);
    const F32 logarithm = rule.bound < 0 ? times_sigmoid(splat(rule.bound), x * -rule.scale)
                                         : softplus(x) * rule.scale;
    const F32 decay = power_of_two(max(splat(kMinLogDecay), logarithm) * kLog2OfE);
    store_unaligned(out + i, decay);
    store_unaligned(out + width + i, decay * load_floats(key + i));
  }
}

// Fetches a strip of a state in four streams, evenly over some passes along another.
class StripFetcher {
 public:
  static constexpr int kStreams = 4;

  StripFetcher(const float* strip, ptrdiff_t keys, ptrdiff_t passes)
      : next_(reinterpret_cast<const uint8_t*>(strip)),
        stream_bytes_(keys * kRowBytes / kStreams),
        step_(ceil_div(kRowBytes, passes)) {}

  // For every kStreams keys of a pass.
  RUNTIME_INLINE void fetch() {
    for_each_sum<kStreams, 1>([&](ptrdiff_t stream, ptrdiff_t) RUNTIME_INLINE {
      __builtin_prefetch(next_ + stream * stream_bytes_, 0, 2);
    });
    next_ += step_;
  }

 private:
  static constexpr ptrdiff_t kRowBytes = kStateStrip * sizeof(float);

  const uint8_t* next_;
  ptrdiff_t stream_bytes_;
  ptrdiff_t step_;
};

RUNTIME_INLINE inline void for_each_key(ptrdiff_t keys, StripFetcher& fetcher, auto visit) {
  for (ptrdiff_t first = 0; first < keys; first += StripFetcher::kStreams) {
    fetcher.fetch();
    for_each_sum<StripFetcher::kStreams, 1>([&](ptrdiff_t i, ptrdiff_t)
                                                RUNTIME_INLINE { visit(first + i); });
  }
}

float* columns_of(float* state, ptrdiff_t keys, ptrdiff_t column) {
  return state + column / kStateStrip * kStateStrip * keys + column % kStateStrip;
}

// Columns of the state do not interact, so a few of them take all the tokens in turn and stay in
// the first-level cache. One pass writes a token, reads its query and recalls the next token's key.
// With a decay for each channel, the key that recalls has been multiplied by it.
template <bool ByChannel>
void update_columns(const DeltaRule& job, ptrdiff_t column, StripFetcher fetcher) {
  const ptrdiff_t keys = job.key_width;
  const ptrdiff_t stride = 2 * keys + job.value_width;
  float* state = columns_of(job.state, keys, column);
  const auto recalling_key = [&](ptrdiff_t token) {
    return (ByChannel ? job.decays + token * 2 * keys : job.rows + token * stride) + keys;
  };

  F32 recalled[kVectors] = {};
  for_each_key(keys, fetcher, [&](ptrdiff_t i) RUNTIME_INLINE {
    unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
      recalled[V] = multiply_add(load_floats(state + i * kStateStrip + V * kLanes),
                                 splat(recalling_key(0)[i]), recalled[V]);
    });
  });
  const auto take = [&]<bool Reads, bool Recalls>(ptrdiff_t token) RUNTIME_INLINE {
    const float* before = state;
    if (token == job.count - job.draft.drafted) state = job.draft.spare;
    const float* query = job.rows + token * stride;
    const float* key = query + keys;
    const float* next_key = recalling_key(token + Recalls);
    const float* decays = job.decays + token * (ByChannel ? 2 * keys : 1);
    const F32 head_decay = splat(ByChannel ? 1 : *decays);
    F32 change[kVectors];
    F32 read[kVectors] = {};
    unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
      const F32 value = load_floats(key + keys + column + V * kLanes);
      change[V] = (value - recalled[V] * head_decay) * job.rates[token];
      recalled[V] = F32{};
    });
    for_each_key(keys, fetcher, [&](ptrdiff_t i) RUNTIME_INLINE {
      const F32 decay = ByChannel ? splat(decays[i]) : head_decay;
      const F32 written = splat(key[i]);
      const F32 asked = splat(query[i]);
      const F32 next = splat(next_key[i]);
      unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
        const ptrdiff_t place = i * kStateStrip + V * kLanes;
        const F32 x = multiply_add(load_floats(before + place), decay, written * change[V]);
        store_unaligned(state + place, x);
        if constexpr (Reads) read[V] = multiply_add(x, asked, read[V]);
        if constexpr (Recalls) recalled[V] = multiply_add(x, next, recalled[V]);
      });
    });
    unroll<Reads ? kVectors : 0>([&]<int V>() RUNTIME_INLINE {
      store_unaligned(job.out + token * job.value_width + column + V * kLanes, read[V]);
    });
  };
  ptrdiff_t token = 0;
  for (; token < lesser(job.draft.replayed, job.count - 1); ++token)
    take.template operator()<false, true>(token);
  for (; token < job.count - 1; ++token) take.template operator()<true, true>(token);
  take.template operator()<true, false>(token);
}

void delta_rule(const DeltaRule& shared) {
  const DeltaRule job = shared;
  if (job.count == 0) return;
  for (int column = 0; column < job.value_width; column += kColumns) {
    const int next = round_up(column + 1, kStateStrip);
    const bool is_last = next == job.value_width && job.upcoming != nullptr;
    const StripFetcher fetcher(is_last ? job.upcoming : columns_of(job.state, job.key_width, next),
                               job.key_width, job.count + 1);
    job.by_channel ? update_columns<true>(job, column, fetcher)
                   : update_columns<false>(job, column, fetcher);
  }
}

// As in the delta rule, a few columns of the state take all the tokens in turn.
void selective_scan(const SelectiveScan& shared) {
  const SelectiveScan job = shared;
  const ptrdiff_t keys = job.key_width;
  for (ptrdiff_t column = 0; column < job.value_width; column += kColumns) {
    float* state = columns_of(job.state, keys, column);
    for (ptrdiff_t token = 0; token < job.count; ++token) {
      const float* before = state;
      if (token == job.count - job.draft.drafted) state = job.draft.spare;
      const float* query = job.rows + token * job.stride;
      const float* key = query + keys;
      const F32 decay = splat(job.decays[token]);
      F32 written[kVectors];
      F32 read[kVectors];
      unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
        const F32 value = load_floats(key + keys + column + V * kLanes);
        written[V] = value * job.steps[token];
        read[V] = value * job.skip;
      });
#pragma GCC unroll 2
      for (ptrdiff_t i = 0; i < keys; ++i) {
        const F32 address = splat(key[i]);
        const F32 asked = splat(query[i]);
        unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
          const ptrdiff_t place = i * kStateStrip + V * kLanes;
          const F32 x = multiply_add(load_floats(before + place), decay, address * written[V]);
          store_unaligned(state + place, x);
          read[V] = multiply_add(x, asked, read[V]);
        });
      }
      unroll<kVectors>([&]<int V>() RUNTIME_INLINE {
        store_unaligned(job.out + token * job.value_width + column + V * kLanes, read[V]);
      });
    }
  }
}

}  // namespace

void add_recurrence(Kernels& kernels) {
  kernels.convolve = convolve;
  kernels.channel_decays = channel_decays;
  kernels.delta_rule = delta_rule;
  kernels.selective_scan = selective_scan;
}

}  // namespace runtime::RUNTIME_ISA
