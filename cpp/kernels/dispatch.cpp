#include "kernels/dispatch.h"
#include "kernels/tuning.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace runtime {

Tuning tuning;

// Calling one of these on a CPU that lacks its instructions is fatal.
namespace scalar {
Kernels make_kernels();
}
namespace avx2 {
Kernels make_kernels();
Kernels make_vnni_kernels();
}  // namespace avx2
namespace avx512bw {
Kernels make_kernels();
}
namespace avx512 {
Kernels make_kernels();
void use_bf16_dot(Kernels&);
Kernels make_amx_kernels(bool in_software);
}  // namespace avx512
namespace neon {
Kernels make_kernels();
Kernels make_i8mm_kernels();
}  // namespace neon

namespace {

constexpr std::string_view kAmxModel = "amx-model";

#ifdef __x86_64__
bool has_f16c() {
  std::array<unsigned, 4> leaf{};
  __get_cpuid(1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  return (leaf[2] & bit_F16C) != 0;
}

bool has_avx_vnni() {
  constexpr unsigned kAvxVnni = 1U << 4;
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  return (leaf[0] & kAvxVnni) != 0;
}

// Linux faults on tile instructions until the process has asked for their registers.
bool amx_is_usable() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 0, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  return (leaf[3] & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<Kernels> detect() {
  std::vector<Kernels> tiers = {scalar::make_kernels()};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c())
    return tiers;
  tiers.push_back(avx2::make_kernels());
  if (has_avx_vnni()) tiers.push_back(avx2::make_vnni_kernels());
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return tiers;
  }
  tiers.push_back(avx512bw::make_kernels());
  if (!__builtin_cpu_supports("avx512vnni")) return tiers;
  tiers.push_back(avx512::make_kernels());
  if (!__builtin_cpu_supports("avx512bf16")) return tiers;
  // Intel's BF16 dot product is slower than its two FP32 multiply-adds.
  if (!__builtin_cpu_is("intel")) avx512::use_bf16_dot(tiers.back());
  tiers.push_back(avx512::make_amx_kernels(true));
  if (amx_is_usable()) tiers.push_back(avx512::make_amx_kernels(false));
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return tiers;
  tiers.push_back(neon::make_kernels());
  if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0) tiers.push_back(neon::make_i8mm_kernels());
#endif
  return tiers;
}

int rank_of(std::string_view name) {
  constexpr std::array<std::string_view, 8> kSlowestFirst = {
      "scalar", "neon", "i8mm", "avx2", "avxvnni", "avx512bw", "avx512", "amx"};
  const auto* found = std::ranges::find(kSlowestFirst, name);
  if (found == kSlowestFirst.end()) {
    throw std::invalid_argument(
        "RUNTIME_ISA is '" + std::string(name) +
        "'; use scalar, avx2, avxvnni, avx512bw, avx512, amx, neon or i8mm");
  }
  return static_cast<int>(found - kSlowestFirst.begin());
}

}  // namespace

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<Kernels> tiers = detect();
  static const std::vector<const Kernels*> pointers = [] {
    std::vector<const Kernels*> all;
    all.reserve(tiers.size());
    for (const Kernels& tier : tiers) all.push_back(&tier);
    return all;
  }();
  return pointers;
}

const Kernels& select_kernels(std::string_view cap) {
  for (const Kernels* tier : available_kernels()) {
    if (tier->name == cap) return *tier;
  }
  const Kernels* best = available_kernels().front();
  for (const Kernels* tier : available_kernels()) {
    if (tier->name == kAmxModel) continue;
    if (cap.empty() || rank_of(tier->name) <= rank_of(cap)) best = tier;
  }
  return *best;
}

const Kernels* deterministic_kernels(const Kernels* tier) {
  // Tiles take only products of many rows, and agree with the vector kernels on int8 alone.
  constexpr int kInt8 = forms::index_of(forms::kInt8);
  static const std::vector<Kernels> exact = [] {
    std::vector<Kernels> tiers;
    for (const Kernels* original : available_kernels()) {
      Kernels& changed = tiers.emplace_back(*original);
      if (original->forms[kInt8].uses_tiles) {
        std::ranges::copy(select_kernels("avx512").forms, changed.forms);
        changed.forms[kInt8] = original->forms[kInt8];
      }
      for (FormKernels& form : changed.forms) {
        if (form.exact_matmul != nullptr) form.matmul = std::exchange(form.exact_matmul, nullptr);
        form.convert = nullptr;
      }
    }
    return tiers;
  }();
  return &*std::ranges::find(exact, std::string_view(tier->name), &Kernels::name);
}

}  // namespace runtime
