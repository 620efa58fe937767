#include "host/control.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/bindings.h"

namespace fp8overlap {
namespace {

// A note may have been cut in the middle of a character.
py::object lenient(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

}  // namespace

void bind_control(py::module_& module) {
  module.attr("inbox_bytes") = sizeof(Inbox);

  // os.memfd_create is missing from Pythons that were built against an old C library, as conda's.
  module.def("anonymous_file", [] {
    constexpr int kCloseOnExec = 1;
    const int fd = syscall(SYS_memfd_create, "fp8overlap", kCloseOnExec);
    if (fd >= 0) return fd;
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  });

  py::class_<HostMapping>(module, "HostMapping")
      .def(py::init<int, int64_t, int>(), WithoutGil())
      .def_property_readonly("address", [](const HostMapping& self) {
        return reinterpret_cast<uintptr_t>(self.data());
      });

  module.def("are_other_layers", &are_other_layers);

  py::enum_<Cause>(module, "Cause")
      .value("NONE", Cause::kNone)
      .value("MISMATCH", Cause::kMismatch)
      .value("STALLED", Cause::kStalled)
      .value("OVERLAP", Cause::kOverlap)
      .value("GONE", Cause::kGone)
      .value("RAISED", Cause::kRaised)
      .value("REFUSED", Cause::kRefused);

  py::class_<Control> control(module, "Control");
  control.attr("num_bytes") = round_up(sizeof(Page), 1 << 16);
  control.def(py::init<int, int, int, double, int>())
      .def_readonly("rank", &Control::rank)
      .def_readonly("world", &Control::world)
      .def_property(
          "timeout", [](const Control& self) { return self.timeout_s.load(); },
          [](Control& self, double seconds) { self.timeout_s = seconds; })
      .def_property_readonly("failed", &Control::failed)
      .def_property_readonly("failure", &Control::failure)
      .def_property_readonly("failure_note",
                             [](const Control& self) { return lenient(self.failure_note()); })
      .def_property_readonly("completed", &Control::completed)
      .def_property_readonly("completed_all", &Control::completed_all)
      .def_property_readonly("in_call", &Control::in_call)
      .def("inbox",
           [](const Control& self, int reader, int sender) {
             return reinterpret_cast<uintptr_t>(&self.inbox(reader, sender));
           })
      .def("watch", &Control::watch)
      .def("close", &Control::close, WithoutGil())
      .def("issue", &Control::issue)
      .def("announce", &Control::announce)
      .def("refuse", &Control::refuse)
      .def("leave", &Control::leave)
      .def("fail", &Control::fail)
      .def("begin", &Control::begin, WithoutGil())
      .def("wait", &Control::wait, WithoutGil())
      .def("signal", &Control::signal)
      .def("finish", &Control::finish)
      .def("dissenter", &Control::dissenter)
      .def("refuser", &Control::refuser)
      .def("straggler", &Control::straggler)
      .def("count_of",
           [](const Control& self, int of) { return count_in(acquire(self.status(of).begun)); })
      .def("refusals_of",
           [](const Control& self, int of) { return acquire(self.status(of).refusals); })
      .def("identity_of",
           [](const Control& self, int of) { return acquire(self.status(of).identity); })
      .def("call_of", [](const Control& self, int of) { return lenient(self.call_of(of)); })
      .def("note_of", [](const Control& self, int of, Cause cause) {
        return lenient(self.note_of(of, cause));
      });
}

}  // namespace fp8overlap
