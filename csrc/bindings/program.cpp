#include <chrono>
#include <thread>

#include "bindings/bindings.h"
#include "host/alignment.h"

#ifdef FO_WITH_CUDA
#include "cuda/executor.h"
#endif

namespace fp8overlap {
namespace {

// A schedule in native form. On the CPU it serves the alignment check alone.
struct Program {
  steps::Schedule schedule;
  py::tuple regions;
#ifdef FO_WITH_CUDA
  std::unique_ptr<Executor> executor;
#endif
};

#ifdef FO_WITH_CUDA
cudaStream_t as_stream(uintptr_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

// CUDA fails a thread's cudaDeviceSynchronize while any stream is being captured. Users know
// nothing of these captures, so their other threads must not meet one. Python's lock is therefore
// held during a capture. A thread that has just released the lock gets this long to enter CUDA
// first.
constexpr std::chrono::microseconds kHeadStart{100};

void record(Program& self, const Addresses& addresses, uintptr_t stream, Link* link) {
  const Executor& executor = *self.executor;
  std::this_thread::sleep_for(kHeadStart);
  Executor::Recording recording = executor.record(addresses, link);
  const py::gil_scoped_release released;
  executor.keep(std::move(recording), as_stream(stream), link);
}

void bind_executor(py::class_<Program>& program) {
  program
      .def(
          "prepare",
          [](Program& self, uintptr_t stream, bool autotune, std::vector<int> excluded,
             bool hopper_kernels, bool cublas_scales) {
            return self.executor->prepare(
                as_stream(stream), {autotune, std::move(excluded), hopper_kernels, cublas_scales});
          },
          WithoutGil())
      .def(
          "tune",
          [](Program& self, const Addresses& addresses, uintptr_t stream, uintptr_t trial) {
            self.executor->tune(addresses, as_stream(stream), reinterpret_cast<char*>(trial));
          },
          WithoutGil())
      .def("set_cut",
           [](Program& self, py::handle steps, py::handle graph_edges) {
             steps::Schedule cut{self.schedule.name, self.schedule.regions, {}, {}, {}, {}};
             read_steps(steps, graph_edges, cut);
             const py::gil_scoped_release released;
             self.executor->set_cut(std::move(cut));
           })
      .def(
          "run",
          [](Program& self, const Addresses& addresses, uintptr_t stream, Link* link,
             bool may_replay) {
            return self.executor->run(addresses, as_stream(stream), link, may_replay);
          },
          WithoutGil())
      .def("record", &record)
      .def(
          "run_captured",
          [](Program& self, const Addresses& addresses, uintptr_t stream, Link& link) {
            self.executor->run_captured(addresses, as_stream(stream), link);
          },
          WithoutGil())
      .def(
          "run_step",
          [](Program& self, size_t index, const Addresses& addresses, uintptr_t stream,
             Link* link) { self.executor->run_step(index, addresses, as_stream(stream), link); },
          WithoutGil());
}
#endif

}  // namespace

void bind_program(py::module_& module) {
  using namespace py::literals;
  py::class_<Program> program(module, "Program");
  program
      .def(py::init([](std::string name, py::object steps, py::object inputs, py::object outputs,
                       [[maybe_unused]] std::optional<int> gpu, py::object graph_edges) {
        auto self = std::make_unique<Program>();
        self->schedule = read_schedule(std::move(name), steps, graph_edges, inputs, outputs);
        self->regions = py::tuple(py::cast(self->schedule.regions));
#ifdef FO_WITH_CUDA
        if (gpu) self->executor = std::make_unique<Executor>(self->schedule, *gpu);
#endif
        return self;
      }))
      .def_readonly("regions", &Program::regions)
      .def("check", [](const Program& self,
                       const Addresses& addresses) { check_schedule(self.schedule, addresses); })
      .def("algorithm", []([[maybe_unused]] const Program& self, [[maybe_unused]] size_t index) {
#ifdef FO_WITH_CUDA
        if (self.executor) return self.executor->algorithm(index);
#endif
        return std::string("torch (CPU)");
      });
#ifdef FO_WITH_CUDA
  bind_executor(program);
#endif
}

}  // namespace fp8overlap
