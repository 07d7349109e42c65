// Writes the start, end, blocks and name of all that a process does on the GPU to the file
// $TRACE_FILE. The driver loads it when $CUDA_INJECTION64_PATH names it; see step_profile.py.

#include <cupti.h>

#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t BUFFER_BYTES = 16 << 20;
FILE* trace;

template <typename Activity>
void write(const CUpti_Activity* record, const char* name, int blocks = 0) {
  const auto& activity = *reinterpret_cast<const Activity*>(record);
  fprintf(trace, "%lu %lu %d %s\n", activity.start, activity.end, blocks, name);
}

void lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(aligned_alloc(8, BUFFER_BYTES));
  *bytes = BUFFER_BYTES;
  *most_records = 0;
}

void read_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t bytes) {
  // Later versions of a record only add fields.
  using Kernel = CUpti_ActivityKernel9;
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, bytes, &record) == CUPTI_SUCCESS) {
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      write<CUpti_ActivityMemset4>(record, "memset");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      write<CUpti_ActivityMemcpy6>(record, "memcpy");
    } else {
      const Kernel& kernel = *reinterpret_cast<Kernel*>(record);
      write<Kernel>(record, kernel.name, kernel.gridX);
    }
  }
  free(buffer);
}

}  // namespace

extern "C" int InitializeInjection() {
  const char* path = getenv("TRACE_FILE");
  if (!path || !(trace = fopen(path, "w"))) {
    return 0;
  }
  cuptiActivityRegisterCallbacks(lend_buffer, read_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
  atexit([] {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fflush(trace);
  });
  return 1;
}
