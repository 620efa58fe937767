// Reads tensors through DLPack's C exchange interface. That needs no link to torch, and takes a
// fifth of the time that asking each tensor from Python does.
//
// Every call of the library comes through here twice. pybind11's dispatcher and casts would take as
// long as the work itself, so these are plain functions of Python's C interface.
#include "bindings/bindings.h"
#include "host/alignment.h"

namespace fp8overlap {
namespace {

// The layouts of DLTensor and DLPackExchangeAPI, which are fixed for major version 1.
struct TensorView {
  char* data;
  int32_t device[2];
  int32_t num_dims;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void *allocate, *export_owned, *import_owned;
  int (*view)(PyObject* tensor, TensorView* view);
};

const ExchangeApi& find_api() {
  const py::object type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  const ExchangeApi* api = nullptr;
  if (!capsule.is_none()) api = capsule.cast<py::capsule>().get_pointer<ExchangeApi>();
  while (api && api->major != 1) api = api->older;
  if (!api || !api->view) {
    throw std::runtime_error(
        "this torch lacks version 1 of DLPack's C exchange interface. Use torch 2.11 or later.");
  }
  return *api;
}

// False, with a Python error set, for a tensor that has no strided memory.
bool view_of(PyObject* tensor, TensorView& view) {
  static const ExchangeApi* api = nullptr;  // Guarded by Python's lock.
  if (!api) api = &find_api();
  if (api->view(tensor, &view)) return false;
  view.data += view.byte_offset;
  return true;
}

// Takes the new reference that a function of Python's returned, or throws its error.
py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

struct Method {
  PyObject* name;

  py::object operator()(py::handle self) const {
    return owned(PyObject_CallMethodNoArgs(self.ptr(), name));
  }
};

// What only torch knows: whether a tensor's memory is all there, and whether it holds its values.
int64_t conditions_of(py::handle tensor, const TensorView& view) {
  static const Method is_neg{PyUnicode_InternFromString("is_neg")},
      storage{PyUnicode_InternFromString("untyped_storage")},
      num_bytes{PyUnicode_InternFromString("nbytes")},
      offset{PyUnicode_InternFromString("storage_offset")};
  int64_t end = PyLong_AsLongLong(offset(tensor).ptr()) + 1;
  for (int dim = 0; dim < view.num_dims; ++dim) end += (view.sizes[dim] - 1) * view.strides[dim];
  const int64_t stored_bytes = PyLong_AsLongLong(num_bytes(storage(tensor)).ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  const bool cut_short = stored_bytes < end * view.type_bits / 8;
  const bool negated = is_neg(tensor).ptr() == Py_True;
  return cut_short | negated << 1 | !view.data << 2 | is_aligned(view.data) << 3;
}

// _C.pyi describes the arguments of these two. Only the library calls them, so they check none.

py::object layouts(PyObject* const* arguments) {
  const auto tensors = py::reinterpret_borrow<py::dict>(arguments[0]);
  std::vector<int64_t> words;
  words.reserve(16 * tensors.size());
  for (const auto& [name, tensor] : tensors) {
    TensorView view;
    if (!view_of(tensor.ptr(), view)) {
      PyErr_Clear();
      return py::none();
    }
    words.insert(words.end(), {py::hash(name), reinterpret_cast<int64_t>(Py_TYPE(tensor.ptr())),
                               view.device[0], view.device[1], view.type_code << 8 | view.type_bits,
                               conditions_of(tensor, view), view.num_dims});
    words.insert(words.end(), view.sizes, view.sizes + view.num_dims);
    words.insert(words.end(), view.strides, view.strides + view.num_dims);
  }
  return owned(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                         words.size() * sizeof(int64_t)));
}

py::object bind_regions(PyObject* const* arguments) {
  PyObject *regions = arguments[0], *tensors = arguments[1], *allocate = arguments[3];
  for (const py::handle each : py::reinterpret_borrow<py::tuple>(arguments[2])) {
    PyObject** fields = PySequence_Fast_ITEMS(each.ptr());
    const py::object tensor = owned(PyObject_Vectorcall(allocate, fields + 1, 3, nullptr));
    if (PyDict_SetItem(tensors, fields[0], tensor.ptr())) throw py::error_already_set();
  }
  py::object addresses = owned(PyList_New(PyTuple_GET_SIZE(regions)));
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(regions); ++index) {
    TensorView view{};
    if (index != kHeapRegion) {
      const py::object tensor = owned(PyObject_GetItem(tensors, PyTuple_GET_ITEM(regions, index)));
      if (!view_of(tensor.ptr(), view)) throw py::error_already_set();
    }
    uintptr_t address = reinterpret_cast<uintptr_t>(view.data);
    if (index == kScratchRegion) address = round_up(address, kWorkspaceAlignment);
    PyList_SET_ITEM(addresses.ptr(), index, owned(PyLong_FromSize_t(address)).release().ptr());
  }
  return addresses;
}

template <py::object (*kFunction)(PyObject* const*)>
PyMethodDef plain_function(const char* name) {
  const auto call = [](PyObject*, PyObject* const* arguments, Py_ssize_t) -> PyObject* {
    try {
      return kFunction(arguments).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call)), METH_FASTCALL,
          nullptr};
}

}  // namespace

void bind_tensors(py::module_& module) {
  static PyMethodDef functions[] = {
      plain_function<layouts>("layouts"), plain_function<bind_regions>("bind_regions"), {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw py::error_already_set();
}

}  // namespace fp8overlap
