// The driver, opened at run time.
#pragma once

#include <cuda.h>

namespace fp8overlap {

// clang-format off
#define FO_DRIVER_SYMBOLS(X)                                                                       \
  X(cuGetErrorString) X(cuStreamBatchMemOp) X(cuTensorMapEncodeTiled) X(cuMemAddressReserve)       \
  X(cuMemAddressFree) X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)   \
  X(cuMemGetAllocationGranularity) X(cuMemExportToShareableHandle)                                 \
  X(cuMemImportFromShareableHandle) X(cuDevicePrimaryCtxGetState) X(cuPointerGetAttributes)
// clang-format on

struct Driver {
  int version;
#define FO_MEMBER(name) decltype(&::name) name;
  FO_DRIVER_SYMBOLS(FO_MEMBER)
#undef FO_MEMBER
};

// Throws an error with a remedy if the driver is absent, too old or incomplete.
const Driver& driver();

}  // namespace fp8overlap
