// One attention layer in each of its forms, beside the textbook formula in float64.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "ops/attention/attention.h"
#include "support/rig.h"
#include "support/weights.h"

namespace runtime {

// kFixed is kGrouped with wider values, in fixed-point pages whatever the options say.
// kMixed absorbs short chunks and expands long ones, as a real model does.
enum class AttentionForm : uint8_t { kGrouped, kFixed, kAbsorbed, kExpanded, kMixed };

struct LayerOptions {
  int workers = 1;
  CacheType cache = CacheType::kF32;
  std::string_view format = "F32";  // of the latent's projections
  int partial_rows = 64;
};

// A sequence's inputs. In latent attention the keys are the rotary key and the values the latent.
struct Text {
  Table queries;
  Table keys;
  Table values;
};

struct Chunk {
  const Text* text;
  int past;
  int length;
  std::vector<int32_t> pages;
};

class AttentionLayer {
 public:
  static constexpr int kPages = 16;
  static constexpr int kMaxRows = 600;

  // Layers of any form and options have the same weights, if their format is the same.
  AttentionLayer(const Kernels& tier, AttentionForm form, const LayerOptions& options = {});

  Text random_text(int length, uint64_t seed = 1) const;
  // The chunks' results, end to end.
  Table step(const std::vector<Chunk>& chunks);
  Table expected(const Text& text, int first, int count) const;

  Cache& cache() { return *cache_; }
  size_t scratch_bytes() const;

 private:
  struct Heads;

  void wire_grouped(const LayerOptions& options);
  void wire_latent(const LayerOptions& options, int shortest_expanded);
  HeadPart part(ActivationsPtr source, int offset, int stride, int width, bool turned) const;
  void attend(const std::vector<HeadPart>& query, std::shared_ptr<KeySource> keys, Lengths lengths,
              int partial_rows, ActivationsPtr output);
  Row turned(const Row& x, int position) const;
  Heads heads_of(const Text& text, int position) const;

  Rig rig_;
  bool latent_;
  int value_width_;
  Weights to_key_;
  Weights to_value_;
  ActivationsPtr queries_, keys_, values_, cos_sin_, output_;
  CachePtr cache_;
  std::vector<OpPtr> ops_;
  std::unique_ptr<Program> program_;
};

}  // namespace runtime
