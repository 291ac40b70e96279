// Working memory from the pool, which spares each call its page faults.
#pragma once

#include <cstddef>

namespace fastcore::pool {

// It starts on a cache line, and is not cleared. Throws std::bad_alloc.
void* take(size_t bytes);
void give_back(void* block) noexcept;

}  // namespace fastcore::pool
