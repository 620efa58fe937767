#include "bindings/bindings.h"
#include "host/alignment.h"
#include "host/mailbox.h"
#include "host/page.h"
#include "host/tiles.h"

PYBIND11_MODULE(_C, module) {
  using namespace fp8overlap;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const AlignmentError& error) {
      const py::object type = py::module_::import("fp8overlap._errors").attr("AlignmentError");
      PyErr_SetString(type.ptr(), error.what());
    }
  });
  module.attr("protocol_version") = kProtocolVersion;
  module.attr("limits") = py::dict(py::arg("ranks") = kMaxRanks, py::arg("channels") = kNumChannels,
                                   py::arg("stores") = kMaxStores, py::arg("outputs") = kMaxOutputs,
                                   py::arg("fused_weights") = kMaxFusedWeights,
                                   py::arg("round_bytes") = kMaxRoundBytes);
  module.attr("mailbox_bytes") = sizeof(Mailbox);
  py::list tiles;
  for (const auto& [mode, n, step_us, end_us] : sm90::kTileShapes) {
    tiles.append(py::make_tuple(sm90::kModeNames[static_cast<int>(mode)], n, step_us, end_us));
  }
  module.attr("tile_shapes") = tiles;
  bind_control(module);
  bind_tensors(module);
#ifdef FO_WITH_CUDA
  bind_cuda(module);
#else
  module.attr("cuda_version") = 0;
  module.attr("architectures") = py::list();
#endif
  bind_program(module);
}
