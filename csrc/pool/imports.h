// Finds where a loaded library keeps the address of a function that it imports, and changes it.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <vector>

namespace fastcore::pool {

class Imports {
 public:
  // `file` is the end of the library's path. Without such a library, nothing is found.
  explicit Imports(const char* file) : file_(file) {
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* self) { return static_cast<Imports*>(self)->read(*library); }, this);
  }

  // Sends the library's calls of a function elsewhere. Returns whether it has any, and all were changed.
  bool redirect(const char* function, void* to) const {
    const uintptr_t page_size = sysconf(_SC_PAGESIZE);
    bool is_found = false;
    for (const auto& [name, slot] : slots_) {
      if (std::strcmp(name, function)) continue;
      const uintptr_t page = slot / page_size * page_size;
      const bool is_sealed = sealed_start_ < page + page_size && page + page_size <= sealed_end_;
      if (is_sealed && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE)) return false;
      __atomic_store_n(reinterpret_cast<void**>(slot), to, __ATOMIC_SEQ_CST), is_found = true;
      if (is_sealed) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
    }
    return is_found;
  }

 private:
  const char* file_;
  std::vector<std::pair<const char*, uintptr_t>> slots_;
  uintptr_t sealed_start_ = 0, sealed_end_ = 0;  // the loader makes this part read-only

  int read(const dl_phdr_info& library) {
    const char* const file = std::strrchr(library.dlpi_name, '/');
    if (!file || std::strcmp(file + 1, file_)) return 0;
    uintptr_t table[DT_NUM] = {};  // glibc has added the library's base to the addresses among these
    for (const ElfW(Phdr)* part = library.dlpi_phdr; part < library.dlpi_phdr + library.dlpi_phnum; ++part) {
      const uintptr_t start = library.dlpi_addr + part->p_vaddr;
      if (part->p_type == PT_GNU_RELRO) sealed_start_ = start, sealed_end_ = start + part->p_memsz;
      if (part->p_type == PT_DYNAMIC)
        for (auto entry = reinterpret_cast<const ElfW(Dyn)*>(start); entry->d_tag != DT_NULL; ++entry)
          if (entry->d_tag < DT_NUM) table[entry->d_tag] = entry->d_un.d_val;
    }
    const auto symbols = reinterpret_cast<const ElfW(Sym)*>(table[DT_SYMTAB]);
    for (const auto& [address, size] : {std::pair(DT_RELA, DT_RELASZ), std::pair(DT_JMPREL, DT_PLTRELSZ)}) {
      const auto first = reinterpret_cast<const ElfW(Rela)*>(table[address]);
      for (auto each = first; each < first + table[size] / sizeof *first; ++each)
        slots_.emplace_back(
            reinterpret_cast<const char*>(table[DT_STRTAB]) + symbols[ELF64_R_SYM(each->r_info)].st_name,
            library.dlpi_addr + each->r_offset);
    }
    return 1;
  }
};

}  // namespace fastcore::pool
