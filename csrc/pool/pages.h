// Blocks of whole pages, which stay mapped after they are freed.
//
// malloc hands a large block back to the kernel at once, so each training step faults in and clears all its tensors
// anew. Here idle ranges merge, and serve any size. The pool does not grow much beyond the most that was in use at
// once: it unmaps idle ranges first.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>

namespace fastcore::pool {

using Address = uintptr_t;

constexpr size_t kPage = 4 << 10, kHugePage = 2 << 20;
constexpr size_t kSlack = 32 << 20;  // mapped beyond the peak
constexpr size_t kLarge = 32 << 20;  // the kernel may take such an idle block back at once, if it runs short

constexpr size_t up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
constexpr size_t down(size_t bytes, size_t unit) { return bytes / unit * unit; }

// Not thread-safe.
class Pages {
 public:
  size_t used = 0, mapped = 0;
  size_t peak = 0, recent_peak = 0;  // of `used`, since the owner last set them

  // Null if the system refuses.
  void* take(size_t bytes) {
    const size_t size = up(bytes, kPage);
    if (by_size_.lower_bound({size, 0}) == by_size_.end() && !grow(size)) return nullptr;
    const auto [length, start] = *by_size_.lower_bound({size, 0});
    remove(idle_.find(start)), insert(start + size, length - size);
    in_use_[start] = size, used += size;
    peak = std::max(peak, used), recent_peak = std::max(recent_peak, used);
    return reinterpret_cast<void*>(start);
  }

  // False if the block is not from here.
  bool give_back(void* block) {
    const auto found = in_use_.find(reinterpret_cast<Address>(block));
    if (found == in_use_.end()) return false;
    const auto [start, size] = *found;
    in_use_.erase(found), used -= size;
    const Address first = up(start, kHugePage);
    if (size >= kLarge) madvise(reinterpret_cast<void*>(first), down(start + size, kHugePage) - first, MADV_FREE);
    merge(start, size);
    return true;
  }

  // Unmaps idle huge pages, until no more than that is mapped or none is left.
  void shrink_to(size_t bytes) {
    for (auto next = idle_.begin(); next != idle_.end() && mapped > bytes;) {
      const auto range = next++;
      const auto [start, length] = *range;
      const Address first = up(start, kHugePage), end = down(start + length, kHugePage);
      const size_t size = first < end ? std::min(end - first, up(mapped - bytes, kHugePage)) : 0;
      if (!size || munmap(reinterpret_cast<void*>(first), size)) continue;
      remove(range), mapped -= size;
      insert(start, first - start), insert(first + size, start + length - first - size);
    }
  }

 private:
  using Ranges = std::map<Address, size_t>;

  Ranges idle_;
  std::set<std::pair<size_t, Address>> by_size_;  // the same ranges
  std::unordered_map<Address, size_t> in_use_;

  void insert(Address start, size_t size) {
    if (size) idle_[start] = size, by_size_.insert({size, start});
  }

  void remove(Ranges::iterator range) { by_size_.erase({range->second, range->first}), idle_.erase(range); }

  void merge(Address start, size_t size) {
    if (const auto after = idle_.find(start + size); after != idle_.end()) size += after->second, remove(after);
    if (auto before = idle_.lower_bound(start); before != idle_.begin())
      if (--before; before->first + before->second == start)
        start = before->first, size += before->second, remove(before);
    insert(start, size);
  }

  bool grow(size_t needed) {
    const size_t size = up(needed, kHugePage), padded = size + kHugePage - kPage;
    shrink_to(std::max(peak, used + needed) + kSlack - size);
    void* const region = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) return false;
    // The kernel maps downwards, so the aligned part usually adjoins the previous region, and their ranges can merge.
    const Address first = reinterpret_cast<Address>(region), start = up(first, kHugePage);
    munmap(region, start - first), munmap(reinterpret_cast<void*>(start + size), first + padded - start - size);
    madvise(reinterpret_cast<void*>(start), size, MADV_HUGEPAGE);
    mapped += size, merge(start, size);
    return true;
  }
};

}  // namespace fastcore::pool
