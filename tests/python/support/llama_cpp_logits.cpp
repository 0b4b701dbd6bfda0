// Writes llama.cpp's logits as floats, with a cache of floats.
//
//     llama_cpp_logits MODEL TOKENS OUTPUT [DRAFT BLOCK ANCHOR...]
//
// TOKENS holds 32-bit integers, and each gets a row. With a DSpark draft, each of the rising
// anchors then gets a block of rows, and after them as many confidences.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "llama.h"

namespace {

llama_context* open(const char* path, llama_context* target) {
  llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
  if (model == nullptr) std::exit(1);
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = 512;
  params.n_threads = params.n_threads_batch = 1;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.ctx_other = target;
  llama_context* context = llama_init_from_model(model, params);
  if (context == nullptr) std::exit(1);
  return context;
}

// Tokens, or else features that the draft caches.
void decode(llama_context* context, int first, int count, llama_token* tokens, float* features) {
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  batch.token = tokens;
  batch.embd = features;
  for (int i = 0; i < count; ++i) {
    batch.pos[i] = first + i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = tokens != nullptr;
  }
  if (llama_decode(context, batch) != 0) std::exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<llama_token> tokens(512);
  tokens.resize(std::fread(tokens.data(), 4, tokens.size(), std::fopen(argv[2], "rb")));
  llama_backend_init();
  llama_context* target = open(argv[1], nullptr);
  llama_context* draft = argc > 4 ? open(argv[4], target) : nullptr;
  const llama_model* head = draft ? llama_get_model(draft) : nullptr;
  const int taps = head ? llama_model_target_layer_ids_n(head) : 0;
  for (int i = 0; i < taps; ++i)
    llama_set_embeddings_layer_inp(target, llama_model_target_layer_ids(head)[i], true);

  const int width = llama_model_n_embd(llama_get_model(target));
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(target)));
  std::FILE* output = std::fopen(argv[3], "wb");
  decode(target, 0, tokens.size(), tokens.data(), nullptr);
  std::fwrite(llama_get_logits(target), 4, tokens.size() * vocabulary, output);
  if (draft == nullptr) return 0;

  std::vector<float> features(tokens.size() * taps * width);
  for (int i = 0; i < taps; ++i) {
    const float* rows =
        llama_get_embeddings_layer_inp(target, llama_model_target_layer_ids(head)[i]);
    for (size_t row = 0; row < tokens.size(); ++row)
      std::copy_n(rows + row * width, width, &features[(row * taps + i) * width]);
  }
  llama_set_embeddings_nextn(draft, true, true);
  llama_set_causal_attn(draft, false);
  std::vector<llama_token> block(std::stoi(argv[5]), llama_vocab_mask(llama_model_get_vocab(head)));
  for (int argument = 6, cached = 0; argument < argc; ++argument) {
    const int anchor = std::stoi(argv[argument]);
    decode(draft, cached, anchor - cached, nullptr, &features[cached * taps * width]);
    block[0] = tokens[cached = anchor];
    decode(draft, anchor, block.size(), block.data(), nullptr);
    std::fwrite(llama_get_logits(draft), 4, block.size() * vocabulary, output);
    for (size_t row = 0; row < block.size(); ++row)
      std::fwrite(llama_get_embeddings_nextn(draft) + row * width, 4, 1, output);
    llama_memory_seq_rm(llama_get_memory(draft), 0, anchor, -1);
  }
}
