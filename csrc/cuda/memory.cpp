#include "cuda/memory.h"

#include <unistd.h>

#include <stdexcept>

#include "cuda/driver.h"
#include "cuda/runtime.h"
#include "host/matrix.h"

namespace fp8overlap {
namespace {

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp properties_for(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kHandleType;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  return properties;
}

}  // namespace

void pin_host_memory(void* data, int64_t num_bytes, int device) {
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  check(cudaHostRegister(data, num_bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
        "pinning shared host memory");
  void* on_device = nullptr;
  cudaHostGetDevicePointer(&on_device, data, 0);
  if (on_device != data) {
    cudaHostUnregister(data);
    throw std::runtime_error("this GPU cannot reach pinned host memory at its host address");
  }
}

void unpin_host_memory(void* data, int device) noexcept {
  clean_up(device, [data] { check(cudaHostUnregister(data), "unpinning shared host memory"); });
}

DeviceMemory::DeviceMemory(int device, int world, int64_t limit_bytes)
    : device_(device), pid_(getpid()) {
  DeviceGuard guard(device);
  const CUmemAllocationProp properties = properties_for(device);
  size_t granule;
  check(driver().cuMemGetAllocationGranularity(&granule, &properties,
                                               CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "querying virtual memory support");
  granule_bytes_ = granule;
  heap_bytes_ = round_up(limit_bytes, granule);
  reserved_bytes_ = heap_bytes_ * world;
  check(driver().cuMemAddressReserve(&base_, reserved_bytes_, granule, 0, 0),
        "reserving addresses");
}

DeviceMemory::~DeviceMemory() {
  if (getpid() != pid_) return;
  clean_up(device_, [this] {
    for (const auto& [address, num_bytes] : pieces_) driver().cuMemUnmap(address, num_bytes);
    driver().cuMemAddressFree(base_, reserved_bytes_);
  });
}

int DeviceMemory::allocate(int64_t num_bytes) const {
  DeviceGuard guard(device_);
  RelaxedCapture relaxed;
  const CUmemAllocationProp properties = properties_for(device_);
  CUmemGenericAllocationHandle handle;
  CUresult status = driver().cuMemCreate(&handle, num_bytes, &properties, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return -1;
  check(status, "allocating shareable GPU memory");
  int fd = -1;
  status = driver().cuMemExportToShareableHandle(&fd, handle, kHandleType, 0);
  driver().cuMemRelease(handle);  // The descriptor keeps the memory.
  check(status, "exporting GPU memory");
  return fd;
}

uintptr_t DeviceMemory::map(int rank, int fd, int64_t offset, int64_t num_bytes) {
  DeviceGuard guard(device_);
  RelaxedCapture relaxed;
  CUmemGenericAllocationHandle handle;
  check(driver().cuMemImportFromShareableHandle(
            &handle, reinterpret_cast<void*>(static_cast<uintptr_t>(fd)), kHandleType),
        "importing a rank's GPU memory");
  const uintptr_t heap = base_ + rank * heap_bytes_;
  const CUresult status = driver().cuMemMap(heap + offset, num_bytes, 0, handle, 0);
  driver().cuMemRelease(handle);
  check(status, "mapping a rank's GPU memory");
  pieces_.emplace_back(heap + offset, num_bytes);
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().cuMemSetAccess(heap + offset, num_bytes, &access, 1), "enabling peer access");
  return heap;
}

}  // namespace fp8overlap
