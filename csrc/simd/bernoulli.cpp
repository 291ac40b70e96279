// torch's Bernoulli draws. The compiler vectorises the plain loops.
#include "../bernoulli.h"

#include "twister.h"

namespace fastcore::bernoulli {
namespace {

void fill(Twister& twister, uint64_t limit, float* out, int64_t total) {
  constexpr int kBatch = 1024;
  constexpr uint32_t kUpperBits = (1 << (kBits - 32)) - 1;
  const int32_t upper_limit = limit >> 32;
  uint32_t words[2 * kBatch];
  for (; total > 0; total -= kBatch, out += kBatch) {
    const int count = total < kBatch ? total : kBatch;
    take_words(twister, words, 2 * count);
    int has_tie = 0;  // the second word matters once in two million draws
    for (int i = 0; i < count; ++i) {
      const int32_t upper = tempered(words[2 * i]) & kUpperBits;
      out[i] = upper < upper_limit ? 1.f : 0.f, has_tie |= upper == upper_limit;
    }
    for (int i = 0; has_tie && i < count; ++i)
      out[i] = (uint64_t{tempered(words[2 * i]) & kUpperBits} << 32 | tempered(words[2 * i + 1])) < limit;
  }
}

}  // namespace

Loop loop(isa::FASTCORE_ISA) { return fill; }

}  // namespace fastcore::bernoulli
