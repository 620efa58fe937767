#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/binding.h"
#include "host/schedule.h"

namespace fp8overlap {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_control(py::module_& module);
void bind_cuda(py::module_& module);
void bind_program(py::module_& module);
void bind_tensors(py::module_& module);

// Reads the named tuples of _schedule/steps.py.
steps::Schedule read_schedule(std::string name, py::handle steps, py::handle graph_edges,
                              py::handle inputs, py::handle outputs);
// The same, into a schedule that has its name and may have regions.
void read_steps(py::handle steps, py::handle graph_edges, steps::Schedule& schedule);

}  // namespace fp8overlap
