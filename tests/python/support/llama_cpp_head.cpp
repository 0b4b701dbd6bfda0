// Writes, as floats, the logits of llama.cpp's MTP head for each token but the first.
//
//     llama_cpp_head MODEL HEAD TOKENS OUTPUT
//
// HEAD may be the model's own file. TOKENS holds 32-bit integers.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

namespace {

llama_context* open(const char* path, llama_context_type type) {
  llama_model_params file = llama_model_default_params();
  file.load_mtp = true;
  llama_model* model = llama_model_load_from_file(path, file);
  if (model == nullptr) std::exit(1);
  llama_context_params params = llama_context_default_params();
  params.ctx_type = type;
  params.n_ctx = params.n_batch = params.n_ubatch = 512;
  params.n_threads = params.n_threads_batch = 1;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, params);
  if (context == nullptr) std::exit(1);
  return context;
}

void process(llama_context* context, const llama_token* tokens, int count, const float* seeds) {
  const size_t width = llama_model_n_embd_out(llama_get_model(context));
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos row = 0; row < count; ++row) {
    llama_batch_ext_add_token(batch, 0, tokens[row]);
    llama_batch_ext_set_pos(batch, row, &row);
    llama_batch_ext_set_output_logits(batch, row, true);
    if (seeds != nullptr)
      llama_batch_ext_set_embd_state(batch, row, {seeds + row * width, 1, width});
  }
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) std::exit(1);
}

}  // namespace

int main(int /*argc*/, char** argv) {
  std::vector<llama_token> tokens(512);
  const int count = std::fread(tokens.data(), 4, tokens.size(), std::fopen(argv[3], "rb"));
  llama_backend_init();
  llama_context* model = open(argv[1], LLAMA_CONTEXT_TYPE_DEFAULT);
  llama_context* head = open(argv[2], LLAMA_CONTEXT_TYPE_MTP);
  llama_set_embeddings_nextn(model, true, false);
  process(model, tokens.data(), count, nullptr);
  process(head, &tokens[1], count - 1, llama_get_embeddings_nextn(model));
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(head)));
  std::fwrite(llama_get_logits(head), 4, (count - 1) * vocabulary, std::fopen(argv[4], "wb"));
}
