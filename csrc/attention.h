// What attention's driver and its vector loops share. fastcore/_ops/attention.py defines the op.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore::attention {

// The scores are computed in blocks of this many queries and keys. Both are multiples of any register block.
constexpr int kQueries = 48, kKeys = 192;
constexpr int kWidest = 32;  // floats in a panel, on any instruction set

// One head's tokens. Each has `depth` floats in a row.
struct Tokens {
  float* data;
  int64_t pitch;
};

struct Head {
  int64_t queries, keys, depth;
  float scale;
  Tokens query, key, value, output;
  const float *bias, *mask;  // (query, key), or null
  float* statistics;         // for each query, its largest score and the reciprocal of its sum of exponentials
};

struct Gradients {
  Tokens output, query, key, value;
  float* bias;  // or null
  bool adds_to_bias;
};

struct Loops {
  // A block of queries. `is_packed` says that the memory still holds this head's keys and values.
  void (*forward)(const Head&, int64_t first_query, float* memory, bool is_packed);
  // A range of keys: their gradients, and their share of the queries'.
  void (*backward)(const Head&, const Gradients&, int64_t first_key, int64_t end_key, float* memory);
};

Loops loops(isa::baseline);
Loops loops(isa::avx2);
Loops loops(isa::avx512);

}  // namespace fastcore::attention
