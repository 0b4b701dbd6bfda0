#include "onednn/library.h"

#include <dlfcn.h>
#include <dnnl.h>

#include <array>
#include <memory>
#include <string_view>

#include "threads/affinity.h"

namespace runtime::onednn {
namespace {

// Null unless it runs on OpenMP: any other runtime would bring a pool of its own.
void* open_library(const std::string& stem) {
  const std::string name = stem + "." + std::to_string(DNNL_VERSION_MAJOR);
  void* opened = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (opened == nullptr) return nullptr;
  const auto about = reinterpret_cast<decltype(&dnnl_version)>(dlsym(opened, "dnnl_version"));
  return about != nullptr && about()->cpu_runtime == DNNL_RUNTIME_OMP ? opened : nullptr;
}

// The one that the build found. Where a wheel has travelled, the one on the loader's path.
void* library() {
  static void* const handle = [] {
    // Under OMP_PROC_BIND, OpenMP pins the thread that loads it.
    const Affinity before = Affinity::of_this_thread();
    void* opened = open_library(RUNTIME_ONEDNN_LIBRARY);
    if (opened == nullptr) opened = open_library("libdnnl.so");
    before.apply_to_this_thread();
    return opened;
  }();
  return handle;
}

#define ONEDNN(name)                                                                           \
  [] {                                                                                         \
    static const auto function = reinterpret_cast<decltype(&(name))>(dlsym(library(), #name)); \
    return function;                                                                           \
  }()

// The OpenMP that oneDNN was bound to: one that the process already had, or else its own.
template <class Function>
Function* openmp(const char* name) {
  void* global = dlsym(RTLD_DEFAULT, name);
  return reinterpret_cast<Function*>(global != nullptr ? global : dlsym(library(), name));
}

// Keeps OpenMP from starting threads for this thread's calls. The old limit is put back, because
// the first worker is the user's thread, which may also run torch.
class OneThread {
 public:
  OneThread() : before_(limit()) { set_limit(1); }
  OneThread(const OneThread&) = delete;
  ~OneThread() { set_limit(before_); }

 private:
  static int limit() {
    static const auto function = openmp<int()>("omp_get_max_threads");
    return function();
  }
  static void set_limit(int threads) {
    static const auto function = openmp<void(int)>("omp_set_num_threads");
    function(threads);
  }

  int before_;
};

template <class T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

// Null if `create` fails.
template <class T, class Create, class... Arguments>
Owned<T> make(Create create, dnnl_status_t (*destroy)(T*), Arguments... arguments) {
  T* made = nullptr;
  return {create(&made, arguments...) == dnnl_success ? made : nullptr, destroy};
}

dnnl_engine_t engine() {
  static dnnl_engine* const engine =
      make(ONEDNN(dnnl_engine_create), ONEDNN(dnnl_engine_destroy), dnnl_cpu, 0).release();
  return engine;
}

struct Tensor {
  std::array<dnnl_dim_t, 3> shape;
  dnnl_data_type_t type;
  dnnl_format_tag_t layout;
};

Owned<dnnl_primitive_desc> describe_convolution(const Tensor& x, const Tensor& weights,
                                                const Tensor& out, dnnl_primitive_attr_t options) {
  const dnnl_dims_t step = {1};
  const dnnl_dims_t none = {0};
  const auto describe = [](const Tensor& tensor) {
    dnnl_memory_desc_t memory{};
    ONEDNN(dnnl_memory_desc_init_by_tag)(&memory, 3, tensor.shape.data(), tensor.type,
                                         tensor.layout);
    return memory;
  };
  const std::array memory = {describe(x), describe(weights), describe(out)};
  dnnl_convolution_desc_t convolution{};
  ONEDNN(dnnl_convolution_forward_desc_init)(&convolution, dnnl_forward_inference,
                                             dnnl_convolution_direct, &memory[0], &memory[1],
                                             nullptr, &memory[2], step, none, none);
  return make(ONEDNN(dnnl_primitive_desc_create), ONEDNN(dnnl_primitive_desc_destroy), &convolution,
              options, engine(), nullptr);
}

bool execute(const dnnl_primitive& primitive, const dnnl_primitive_desc& description,
             const uint8_t* x, const uint8_t* panels, float* out) {
  const OneThread one_thread;
  const auto wrap = [&](dnnl_query_t part, const void* data) {
    return make(ONEDNN(dnnl_memory_create), ONEDNN(dnnl_memory_destroy),
                ONEDNN(dnnl_primitive_desc_query_md)(&description, part, 0), engine(),
                const_cast<void*>(data));
  };
  const auto source = wrap(dnnl_query_src_md, x);
  const auto weights = wrap(dnnl_query_weights_md, panels);
  const auto target = wrap(dnnl_query_dst_md, out);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto scratch = wrap(dnnl_query_scratchpad_md, DNNL_MEMORY_ALLOCATE);
  const auto stream = make(ONEDNN(dnnl_stream_create), ONEDNN(dnnl_stream_destroy), engine(),
                           dnnl_stream_default_flags);
  const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, source.get()},
                                       {DNNL_ARG_WEIGHTS, weights.get()},
                                       {DNNL_ARG_DST, target.get()},
                                       {DNNL_ARG_SCRATCHPAD, scratch.get()}};
  return source && weights && target && scratch && stream &&
         ONEDNN(dnnl_primitive_execute)(&primitive, stream.get(), 4, arguments) == dnnl_success &&
         ONEDNN(dnnl_stream_wait)(stream.get()) == dnnl_success;
}

}  // namespace

std::string version() {
  return std::to_string(DNNL_VERSION_MAJOR) + "." + std::to_string(DNNL_VERSION_MINOR);
}

// A convolution of width 1, because its blocked weights are our panels byte for byte. oneDNN's
// matmul is as fast only on a layout of its own.
PanelProduct panel_product(bool bf16, int rows, int outputs, int columns) {
  if (library() == nullptr) return {};
  const OneThread one_thread;
  const auto options =
      make(ONEDNN(dnnl_primitive_attr_create), ONEDNN(dnnl_primitive_attr_destroy));
  // A primitive that keeps its own scratch cannot run on two threads.
  ONEDNN(dnnl_primitive_attr_set_scratchpad_mode)(options.get(), dnnl_scratchpad_mode_user);
  const dnnl_data_type_t type = bf16 ? dnnl_bf16 : dnnl_f32;
  const std::shared_ptr description =
      describe_convolution({{1, columns, rows}, type, dnnl_nwc},
                           {{outputs, columns, 1}, type, bf16 ? dnnl_OIw8i16o2i : dnnl_OIw16i16o},
                           {{1, outputs, rows}, dnnl_f32, dnnl_nwc}, options.get());
  if (!description) return {};

  const char* name = "ref";
  ONEDNN(dnnl_primitive_desc_query)(description.get(), dnnl_query_impl_info_str, 0,
                                    static_cast<void*>(&name));
  if (std::string_view(name).starts_with("ref")) return {};
  const std::shared_ptr primitive =
      make(ONEDNN(dnnl_primitive_create), ONEDNN(dnnl_primitive_destroy), description.get());
  if (!primitive) return {};
  return [primitive, description](const uint8_t* x, const uint8_t* panels, float* out) {
    return execute(*primitive, *description, x, panels, out);
  };
}

// The GEMM call, because the int8 primitives want signed weights and round their sums to floats.
bool multiply_bytes(const uint8_t* weights, const uint8_t* x, int rows, int outputs, int columns,
                    int32_t* sums) {
  if (library() == nullptr) return false;
  const OneThread one_thread;
  const int32_t offset = 0;
  return ONEDNN(dnnl_gemm_u8s8s32)('N', 'T', 'F', outputs, rows, columns, 1, weights, columns, 0,
                                   reinterpret_cast<const int8_t*>(x), columns, 0, 0, sums, rows,
                                   &offset) == dnnl_success;
}

}  // namespace runtime::onednn
