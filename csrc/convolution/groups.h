// Runs a grouped layer as that many plain ones, each on some of the channels.
#pragma once

#include <exception>

#include "../batch.h"
#include "../parallel.h"

namespace fastcore::convolution {

// The weights' second axis has one group's channels of `image`, and their first has all those of `grid`. For a plain
// layer these are its input and its output.
inline int64_t count_groups(const Batch& image, const Batch& grid, const Batch& weights) {
  const int64_t groups = image.channels / weights.channels;
  require(
      groups * weights.channels == image.channels && weights.size[0] == grid.channels && grid.channels % groups == 0,
      "a convolution's weight must match the channels of its input and output");
  return groups;
}

// Calls body(group, threads) for each group, and returns whether all succeed. Many groups get one thread each.
template <class F>
bool for_each_group(int64_t groups, int threads, F body) {
  const bool is_shared_out = groups >= 8 || groups % threads == 0;
  std::atomic<bool> succeeded{true}, has_thrown{false};
  std::exception_ptr thrown;
  parallel_for(groups, INT64_MAX, is_shared_out ? threads : 1, [&](int64_t group) {
    try {  // an exception must not leave an OpenMP team
      if (succeeded && !body(group, is_shared_out ? 1 : threads)) succeeded = false;
    } catch (...) {
      succeeded = false;
      if (!has_thrown.exchange(true)) thrown = std::current_exception();
    }
  });
  if (thrown) std::rethrow_exception(thrown);
  return succeeded;
}

}  // namespace fastcore::convolution
