// Reads tensors through DLPack's C exchange interface. That needs no link to torch, and takes a
// fifth of the time that asking each tensor from Python does.
#include <cstring>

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

struct Method {
  PyObject* name;

  py::object operator()(py::handle self) const {
    PyObject* result = PyObject_CallMethodNoArgs(self.ptr(), name);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
};

// What only torch knows: whether a tensor's memory is all there, and whether it holds its values.
int64_t conditions_of(py::handle tensor, const TensorView& view) {
  static const Method is_neg{PyUnicode_InternFromString("is_neg")},
      storage{PyUnicode_InternFromString("untyped_storage")},
      num_bytes{PyUnicode_InternFromString("nbytes")},
      offset{PyUnicode_InternFromString("storage_offset")};
  int64_t end = offset(tensor).cast<int64_t>() + 1;
  for (int dim = 0; dim < view.num_dims; ++dim) end += (view.sizes[dim] - 1) * view.strides[dim];
  const bool cut_short = num_bytes(storage(tensor)).cast<int64_t>() < end * view.type_bits / 8;
  const bool negated = is_neg(tensor).cast<bool>();
  return cut_short | negated << 1 | !view.data << 2 | is_aligned(view.data) << 3;
}

py::object layouts(const py::dict& tensors) {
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
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

}  // namespace

void add_tensors(const py::dict& tensors, const py::tuple& wanted, py::handle allocate) {
  for (const py::handle each : wanted) {
    PyObject** fields = PySequence_Fast_ITEMS(each.ptr());
    PyObject* tensor = PyObject_Vectorcall(allocate.ptr(), fields + 1, py::len(each) - 1, nullptr);
    if (!tensor) throw py::error_already_set();
    tensors[fields[0]] = py::reinterpret_steal<py::object>(tensor);
  }
}

Addresses addresses_of(const py::tuple& regions, const py::dict& tensors) {
  Addresses addresses(regions.size());
  for (size_t index = 0; index < addresses.size(); ++index) {
    if (index == kHeapRegion) continue;
    TensorView view;
    if (!view_of(py::object(tensors[regions[index]]).ptr(), view)) throw py::error_already_set();
    addresses[index] = reinterpret_cast<uintptr_t>(view.data);
  }
  addresses[kScratchRegion] = round_up(addresses[kScratchRegion], kWorkspaceAlignment);
  return addresses;
}

void bind_tensors(py::module_& module) { module.def("layouts", &layouts); }

}  // namespace fp8overlap
