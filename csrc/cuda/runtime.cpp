#include "cuda/runtime.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <mutex>
#include <set>
#include <stdexcept>

#include "cuda/driver.h"
#include "host/text.h"

namespace fp8overlap {
namespace {

constexpr int kSymbolVersion = 12000;  // Fixes the ABI of each driver symbol.
constexpr int kMaxDevices = 64;

std::string version_text(int version) { return text(version / 1000, ".", version % 1000 / 10); }

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    throw std::runtime_error(text("cannot open the NVIDIA driver: ", dlerror(),
                                  ". Install it, or give this container access to the GPU."));
  }
  const auto get_version =
      reinterpret_cast<decltype(&cuDriverGetVersion)>(dlsym(library, "cuDriverGetVersion"));
  const auto get_symbol =
      reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(library, "cuGetProcAddress_v2"));
  Driver result{};
  if (get_version) get_version(&result.version);
  const auto refuse = [&](const std::string& fault) {
    return std::runtime_error(
        text("the driver ", path_of(library), " (CUDA ", version_text(result.version), ") ", fault,
             "; fp8overlap was built with CUDA ", version_text(CUDART_VERSION),
             ". Update the driver, take stub and compat folders off "
             "LD_LIBRARY_PATH, or rebuild with an older toolkit. `fp8overlap doctor` shows more."));
  };
  if (!get_version) throw refuse("lacks cuDriverGetVersion");
  if (result.version / 1000 < CUDART_VERSION / 1000) throw refuse("is too old");
  if (!get_symbol) throw refuse("lacks cuGetProcAddress_v2");
  const auto bind = [&](auto& member, const char* name) {
    void* symbol = nullptr;  // A missing symbol may come back as success and null.
    get_symbol(name, &symbol, kSymbolVersion, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (!symbol) throw refuse(text("lacks ", name));
    member = reinterpret_cast<std::remove_reference_t<decltype(member)>>(symbol);
  };
#define FO_BIND(name) bind(result.name, #name);
  FO_DRIVER_SYMBOLS(FO_BIND)
#undef FO_BIND
  return result;
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(text("CUDA error while ", action, ": ", cudaGetErrorString(status),
                                ". It may stem from earlier work; FP8OVERLAP_DEBUG_ALIGNMENT=1 "
                                "finds the step at fault."));
}

void check(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  const char* description = "unknown error";
  driver().cuGetErrorString(status, &description);
  throw std::runtime_error(text("CUDA driver error ", static_cast<int>(status), " while ", action,
                                ": ", description, ". `fp8overlap doctor` checks this machine."));
}

std::string path_of(void* library) {
  link_map* entry = nullptr;
  return dlinfo(library, RTLD_DI_LINKMAP, &entry) == 0 ? entry->l_name : "?";
}

const Driver& driver() {
  static const Driver instance = open_driver();
  return instance;
}

const DeviceInfo& current_device_info() {
  static std::array<DeviceInfo, kMaxDevices> infos;
  static std::array<std::once_flag, kMaxDevices> known;
  int device;
  check(cudaGetDevice(&device), "finding the current device");
  std::call_once(known.at(device), [device] {
    const auto attribute = [device](cudaDeviceAttr name) {
      int value;
      check(cudaDeviceGetAttribute(&value, name, device), "querying the device");
      return value;
    };
    infos[device] = {device,
                     attribute(cudaDevAttrMultiProcessorCount),
                     10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                         attribute(cudaDevAttrComputeCapabilityMinor),
                     attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                     attribute(cudaDevAttrL2CacheSize),
                     attribute(cudaDevAttrMpsEnabled) != 0};
  });
  return infos[device];
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "finding the current device");
  // A new thread has no context until it selects a device, even the one that counts as current.
  thread_local int last_selected = -1;
  if (previous_ == device && last_selected == device) return;
  check(cudaSetDevice(device), "selecting the device");
  last_selected = device;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ == device_) return;
  // Selecting a device creates its context, which must not happen to one that torch never used.
  unsigned flags;
  int active = 0;
  driver().cuDevicePrimaryCtxGetState(previous_, &flags, &active);
  if (active) cudaSetDevice(previous_);
}

Owned<cudaStream_t> new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

unsigned long long capture_id(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "querying a stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id;
}

void launch_kernel(const void* kernel, const char* action, const Grid& grid, cudaStream_t stream,
                   const void* params) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  const DeviceInfo& device = current_device_info();
  // The kernels that may use all shared memory, with their devices. Each thread has its own set,
  // which needs no lock.
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (grid.shared_bytes > kDefaultSharedBytes && !allowed.count({kernel, device.index})) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    check(cudaFuncSetAttribute(kernel, limit, device.shared_bytes), action);
    allowed.emplace(kernel, device.index);
  }
  cudaLaunchAttribute attributes[2] = {};
  auto& [early, cluster] = attributes;
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const unsigned num_attributes = grid.cluster_blocks > 1 ? 2 : device.capability >= 90;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream,      attributes,   num_attributes};
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), action);
}

}  // namespace fp8overlap
