#include "isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace fastcore {
namespace {

#if defined(__aarch64__)
const char* const kNames[] = {"neon"};
#else
const char* const kNames[] = {"baseline", "avx2", "avx512"};
#endif

Isa best_isa() {
#if FASTCORE_HAS_AVX
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can query.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

std::atomic<Isa> current{best_isa()};

}  // namespace

Isa current_isa() { return current; }

std::string current_isa_name() { return kNames[static_cast<int>(current_isa())]; }

std::vector<std::string> supported_isas() { return {kNames, kNames + static_cast<int>(best_isa()) + 1}; }

void set_isa(const std::string& name) {
  const auto names = supported_isas();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this CPU cannot run the instruction set '" + name + "'");
  current = static_cast<Isa>(found - names.begin());
}

}  // namespace fastcore
