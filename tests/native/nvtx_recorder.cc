// Stands in for a profiler. NVTX loads it from NVTX_INJECTION64_PATH, and it counts the ranges.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

std::mutex mutex;
auto& ended = *new std::map<std::string, int>;
thread_local std::vector<std::string> open_ranges;

int Push(const char* name) {
  open_ranges.push_back(name);
  return 0;
}

int Pop() {
  if (open_ranges.empty()) return -1;  // another library's range, begun by another function
  std::lock_guard lock(mutex);
  ++ended[open_ranges.back()];
  open_ranges.pop_back();
  return 0;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int CountRanges(const char* name) {
  std::lock_guard lock(mutex);
  return ended[name];
}

extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions;
  unsigned size;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &size)) return 0;
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(Push);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(Pop);
  return 1;
}
