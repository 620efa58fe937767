// Reads the named tuples of _schedule/steps.py into the structs of host/steps.h, field by field.
#include <algorithm>

#include "bindings/bindings.h"
#include "host/text.h"

namespace fp8overlap {
namespace {

using namespace steps;

Scaling scaling_named(const std::string& name) {
  if (name == "tensor") return Scaling::kTensor;
  if (name == "row") return Scaling::kRow;
  return name == "1x128" ? Scaling::k1x128 : Scaling::k128x128;
}

std::string type_name(py::handle value) { return py::str(py::type::of(value).attr("__name__")); }

class Reader {
 public:
  // It adds each region that it meets for the first time.
  explicit Reader(std::vector<std::string>& regions) : regions_(regions) {}

  template <typename T>
  void read(py::handle value, T& target) {
    if (!value.is_none()) fill(value, target);
  }

 private:
  void fill(py::handle value, Matrix& matrix) {
    using Fields = std::tuple<std::string, int64_t, int64_t, int64_t, int, int64_t, int64_t, int>;
    const auto [region, offset, rows, cols, type, row_stride, col_stride, rank] =
        value.cast<Fields>();
    matrix = {reinterpret_cast<char*>(offset), rows, cols, row_stride, col_stride, Type(type)};
    matrix.region = std::find(regions_.begin(), regions_.end(), region) - regions_.begin();
    matrix.rank = rank;
    if (static_cast<size_t>(matrix.region) == regions_.size()) regions_.push_back(region);
  }

  void fill(py::handle value, Operand& operand) {
    read(value.attr("data"), operand.data);
    const py::object scales = value.attr("scales");
    if (scales.is_none()) return;
    Matrix grid;
    read(scales.attr("grid"), grid);
    operand.scales = {reinterpret_cast<float*>(grid.data), grid.row_stride, grid.col_stride,
                      scaling_named(py::str(scales.attr("scaling"))), grid.region};
  }

  void fill(py::handle value, Source& source) {
    const std::string name = type_name(value);
    if (name == "Normalized") return fill(value, source.normalized);
    if (name == "Activated") return fill(value, source.activated);
    fill(value, source.stored);
  }

  void fill(py::handle value, Flag& flag) {
    const auto [place, channel, index] = value.cast<std::tuple<int, int, int>>();
    flag = {Place(place), channel, index};
  }

  template <size_t kIndex = 0>
  void fill_step(const std::string& name, py::handle value, BoxedStep& step) {
    if constexpr (kIndex == std::variant_size_v<Step>) {
      throw std::logic_error("host/steps.h has no step " + name);
    } else if (name == std::variant_alternative_t<kIndex, Step>::kName) {
      using Kind = std::variant_alternative_t<kIndex, Step>;
      fill(value, *step.emplace<kIndex>(std::make_unique<Kind>()));
    } else {
      fill_step<kIndex + 1>(name, value, step);
    }
  }
  void fill(py::handle value, BoxedStep& step) { fill_step(type_name(value), value, step); }

  template <typename T>
  void fill(py::handle value, std::vector<T>& list) {
    list.reserve(py::len(value));
    for (py::handle item : value) read(item, list.emplace_back());
  }

  template <typename T>
  void fill(py::handle value, T& target) {
    if constexpr (kHasFields<T>) {
      size_t count = 0;
      target.for_each_field([&](const char* name, auto& field) {
        read(value.attr(name), field);
        ++count;
      });
      if (count != py::len(value)) {
        throw std::logic_error(text(type_name(value), " has fields that host/steps.h lacks"));
      }
    } else {
      target = value.cast<T>();
    }
  }

  std::vector<std::string>& regions_;
};

}  // namespace

void read_steps(py::handle steps, py::handle graph_edges, Schedule& schedule) {
  Reader reader(schedule.regions);
  reader.read(steps, schedule.steps);
  reader.read(graph_edges, schedule.graph_edges);
}

Schedule read_schedule(std::string name, py::handle steps, py::handle graph_edges,
                       py::handle inputs, py::handle outputs) {
  Schedule schedule{std::move(name), {"scratch", "heap"}, {}, {}, {}, {}};
  read_steps(steps, graph_edges, schedule);
  Reader reader(schedule.regions);
  reader.read(inputs, schedule.inputs);
  reader.read(outputs, schedule.outputs);
  return schedule;
}

}  // namespace fp8overlap
