#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/binding.h"
#include "host/steps.h"

namespace fp8overlap {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_control(py::module_& module);
void bind_cuda(py::module_& module);
void bind_program(py::module_& module);
void bind_tensors(py::module_& module);

// Reads the named tuples of _schedule/steps.py.
steps::Schedule read_schedule(std::string name, py::handle steps, py::handle inputs,
                              py::handle outputs);

// Adds tensors to the dict. Each of `wanted` is a name, then the arguments of `allocate`.
void add_tensors(const py::dict& tensors, const py::tuple& wanted, py::handle allocate);

// Where the tensors of those names start. The scratch is aligned, and the heap is left at 0.
Addresses addresses_of(const py::tuple& regions, const py::dict& tensors);

}  // namespace fp8overlap
