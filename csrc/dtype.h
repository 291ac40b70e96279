// Element types, and strided runs of elements. The SIMD loops see tensors only as these.
#pragma once

#include <cstdint>

namespace fastcore {

enum class Dtype { f32, f16, bf16, f64, u8, i8, i16, i32, i64, other };  // bool reads as u8

constexpr int64_t kItemSize[] = {4, 2, 2, 8, 1, 1, 2, 4, 8, 0};

struct Run {
  char* data;
  Dtype dtype;
  int64_t stride;  // in elements
};

// Several runs of one length: the channels of a sample.
struct Rows {
  char* data;
  Dtype dtype;
  int64_t count;
  int64_t row_stride, stride;  // in elements
};

}  // namespace fastcore
