#include "bindings/bindings.h"
#include "cuda/clusters.h"
#include "cuda/driver.h"
#include "cuda/link.h"
#include "cuda/memory.h"
#include "cuda/recorder.h"
#include "cuda/replays.h"
#include "cuda/tuning.h"
#include "host/text.h"

namespace fp8overlap {
namespace {

constexpr int kFirstWithFp8 = 89;

// Machine code runs on later GPUs of its own generation, unless it is for an "a" target.
bool has_code_for(int capability) {
  std::istringstream list(FO_ARCHITECTURES);
  for (std::string name; std::getline(list, name, ',');) {
    const int built = std::stoi(name);
    const bool same_generation = built / 10 == capability / 10 && built <= capability;
    if (name.back() == 'a' ? built == capability : same_generation) return true;
  }
  return false;
}

void load_cuda(const std::string& cublas_lt, int device) {
  driver();
  load_cublas(cublas_lt);
  DeviceGuard guard(device);
  const int capability = current_device_info().capability;
  const std::string gpu =
      text("cuda:", device, " has compute capability ", capability / 10, ".", capability % 10);
  if (capability < kFirstWithFp8) {
    throw std::runtime_error(gpu +
                             "; FP8 needs 8.9 or later. Use an Ada, Hopper or Blackwell GPU.");
  }
  if (!has_code_for(capability)) {
    throw std::runtime_error(text(gpu,
                                  ", and fp8overlap was built for " FO_ARCHITECTURES
                                  " only. Reinstall it with FP8OVERLAP_ARCHS=",
                                  capability, capability == 90 ? "a." : "."));
  }
  check_clusters_under_mps(device);
}

}  // namespace

void bind_cuda(py::module_& module) {
  using namespace py::literals;
  module.attr("cuda_version") = CUDART_VERSION;
  module.attr("architectures") = py::str(FO_ARCHITECTURES).attr("split")(",");
  module.def("load_driver", [] { return driver().version; });
  module.def("load_cuda", &load_cuda, "cublas_lt"_a, "device"_a);
  module.def("cublas_version", [] { return cublas().version; });
  module.def("is_under_mps", [](int device) {
    DeviceGuard guard(device);
    return current_device_info().under_mps;
  });
  module.def("has_native_atomics", [](int device, int peer) {
    int supported = 0;
    const auto attribute = cudaDevP2PAttrNativeAtomicSupported;
    if (cudaDeviceGetP2PAttribute(&supported, attribute, device, peer) == cudaSuccess) {
      return supported != 0;
    }
    cudaGetLastError();  // A pair that cannot be queried has none.
    return false;
  });
  module.def("has_broken_clusters", &has_broken_clusters);
  module.def("tuning_count", &Tuning::num_measured);
  module.def("cached_gemm_count", &Matmul::num_cached);
  module.def("forget_replays", &replays::clear, WithoutGil());
  module.def("replay_counts", [] {
    const auto [replayed, recorded, failed, kept_steps, max_kept_steps] = replays::counts();
    return py::dict("replayed"_a = replayed, "recorded"_a = recorded, "failed"_a = failed,
                    "kept_steps"_a = kept_steps, "max_kept_steps"_a = max_kept_steps);
  });

  py::class_<DeviceMemory>(module, "DeviceMemory")
      .def(py::init<int, int, int64_t>())
      .def_property_readonly("granule_bytes", &DeviceMemory::granule_bytes)
      .def("allocate", &DeviceMemory::allocate, WithoutGil())
      .def("map", &DeviceMemory::map, WithoutGil());

  py::class_<Recorder>(module, "Recorder")
      .def(py::init<int>())
      .def_property_readonly(
          "stream", [](const Recorder& self) { return reinterpret_cast<uintptr_t>(self.stream()); })
      .def("begin", &Recorder::begin)
      .def("end", &Recorder::end, WithoutGil())
      .def(
          "replay",
          [](const Recorder& self, uintptr_t stream) {
            self.replay(reinterpret_cast<cudaStream_t>(stream));
          },
          WithoutGil())
      .def("forget", &Recorder::forget, WithoutGil());

  using List = std::vector<uintptr_t>;
  const auto on_stream = [](void (Link::*method)(cudaStream_t)) {
    return [method](Link& self, uintptr_t stream) {
      (self.*method)(reinterpret_cast<cudaStream_t>(stream));
    };
  };
  py::class_<Link>(module, "Link")
      .def(py::init([](int device, Control& control, uintptr_t inboxes, const List& polled,
                       const List& streamed, bool yielding, bool one_stream, bool one_queue,
                       bool simulated, bool writes_signals) {
             return std::make_unique<Link>(
                 device, control, inboxes, polled, streamed,
                 Link::Options{yielding, one_stream, one_queue, simulated, writes_signals});
           }),
           "device"_a, "control"_a, "inboxes"_a, "polled"_a, "streamed"_a, py::kw_only(),
           "yielding"_a = false, "one_stream"_a = false, "one_queue"_a = false,
           "simulated"_a = false, "writes_signals"_a = false, py::keep_alive<1, 3>())
      .def_property_readonly("captured", &Link::captured)
      .def("gave_up", &Link::gave_up, WithoutGil())
      .def("open_mailbox", &Link::open_mailbox, WithoutGil())
      .def("set_heaps", &Link::set_heaps)
      .def("stream", [](const Link& self,
                        int index) { return reinterpret_cast<uintptr_t>(self.side_stream(index)); })
      .def("enter", on_stream(&Link::enter), WithoutGil())
      .def("leave", on_stream(&Link::leave), WithoutGil())
      .def("abandon", on_stream(&Link::abandon), WithoutGil())
      .def("idle", &Link::idle, WithoutGil())
      .def("close", &Link::close, WithoutGil());
}

}  // namespace fp8overlap
