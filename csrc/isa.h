// Run-time choice among the builds of simd/.
#pragma once

#include <string>
#include <vector>

namespace fastcore {

// One tag per build. An op overloads a function on them that returns its table of loops.
namespace isa {
struct baseline {};
struct avx2 {};
struct avx512 {};
}  // namespace isa

enum class Isa { baseline, avx2, avx512 };

Isa current_isa();
std::string current_isa_name();
std::vector<std::string> supported_isas();  // slowest first
void set_isa(const std::string& name);

template <class F>
auto dispatch(F loops) {
#if FASTCORE_HAS_AVX
  if (current_isa() == Isa::avx512) return loops(isa::avx512{});
  if (current_isa() == Isa::avx2) return loops(isa::avx2{});
#endif
  return loops(isa::baseline{});
}

}  // namespace fastcore
