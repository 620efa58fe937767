#include <algorithm>

#include "bindings/bindings.h"

namespace fp8overlap {
namespace {

using namespace steps;

Scaling scaling_named(const std::string& name) {
  if (name == "tensor") return Scaling::kTensor;
  if (name == "row") return Scaling::kRow;
  return name == "1x128" ? Scaling::k1x128 : Scaling::k128x128;
}

// One named tuple. `fields["name"]` converts to whatever the receiving member is.
class Fields {
 public:
  Fields(py::handle value, const std::vector<std::string>& regions)
      : value_(py::reinterpret_borrow<py::object>(value)), regions_(regions) {}

  Fields operator[](const char* name) const { return {value_.attr(name), regions_}; }

  operator bool() const { return value_.cast<bool>(); }
  operator int() const { return value_.cast<int>(); }
  operator int64_t() const { return value_.cast<int64_t>(); }
  operator float() const { return value_.cast<float>(); }

  template <typename T>
  std::vector<T> list() const {
    std::vector<T> items;
    for (py::handle item : value_) items.push_back(Fields(item, regions_).operator T());
    return items;
  }

  MaybeFlags maybe_flags() const {
    MaybeFlags flags;
    for (py::handle item : value_) {
      flags.emplace_back();
      if (!item.is_none()) flags.back() = Fields(item, regions_).operator Flag();
    }
    return flags;
  }

  operator View() const {
    if (value_.is_none()) return {};
    const auto [region, offset, rows, cols, type, row_stride, col_stride] =
        value_.cast<std::tuple<std::string, int64_t, int64_t, int64_t, int, int64_t, int64_t>>();
    const auto found = std::find(regions_.begin(), regions_.end(), region);
    if (found == regions_.end()) throw std::logic_error("unknown region " + region);
    return {static_cast<int>(found - regions_.begin()), offset,
            Matrix{nullptr, rows, cols, row_stride, col_stride, static_cast<Type>(type)}};
  }

  operator steps::Operand() const {
    if (value_.is_none()) return {};
    const Fields scales = (*this)["scales"];
    if (scales.value_.is_none()) return {(*this)["data"], {}, {}};
    const View grid = scales["grid"];
    return {(*this)["data"], grid,
            Scales{nullptr, grid.shape.row_stride, grid.shape.col_stride, scales["shard_rows"],
                   scales["shard_stride"], scaling_named(py::str(scales["scaling"].value_))}};
  }

  operator Flag() const {
    const int place = (*this)["place"];
    return {static_cast<Place>(place), (*this)["channel"], (*this)["index"]};
  }
  operator Share() const { return {(*this)["source"], (*this)["target"]}; }
  operator Product() const { return {(*this)["weight"], (*this)["bias"], (*this)["out"]}; }
  operator Target() const {
    if (value_.is_none()) return {};
    return {(*this)["operand"], (*this)["bounds"], (*this)["given"]};
  }

  operator Step() const { return {(*this)["stream"], action()}; }

 private:
  decltype(Step::action) action() const {
    const Fields& f = *this;
    const std::string kind = py::str(py::type::of(value_).attr("__name__"));
    if (kind == "Record") return Record{f["event"]};
    if (kind == "Await") return Await{f["event"]};
    if (kind == "Begin") return Begin{f["shares"].list<Share>(), f["announce"]};
    if (kind == "Finish") return Finish{f["outputs"].list<View>()};
    if (kind == "Push") return Push{f["peer"], f["source"], f["target"]};
    if (kind == "Signal") return Signal{f["peer"], f["flag"]};
    if (kind == "Wait") return Wait{f["flags"].list<Flag>()};
    if (kind == "Poll") return Poll{f["flags"].list<Flag>()};
    if (kind == "Exchange") return Exchange{};
    if (kind == "Copy") return Copy{f["source"], f["target"]};
    if (kind == "Zero") return Zero{f["target"].operator View()};
    if (kind == "UpdateAmaxHistory")
      return UpdateAmaxHistory{f["history"], f["observed"].list<View>()};
    if (kind == "Gemm") {
      return Gemm{f["x"],          f["product"],    f["workspace"],   f["staging"],
                  f["fast_accum"], f["accumulate"], f["tokens_inner"]};
    }
    if (kind == "Fused") {
      const Fields tiling = f["tiling"];
      return Fused{f["x"],
                   f["own"],
                   f["wire"],
                   f["products"].list<Product>(),
                   f["shard_rows"],
                   f["segment_rows"],
                   f["wire_stride"],
                   f["order"].list<int>(),
                   tiling["bands"].list<int>(),
                   f["waits"].maybe_flags(),
                   f["signals"].maybe_flags(),
                   tiling["width"],
                   f["fast_accum"]};
    }
    if (kind == "Reduce") {
      return Reduce{f["parts"].list<steps::Operand>(), f["waits"].maybe_flags(), f["bias"],
                    f["out"]};
    }
    if (kind == "Amax") {
      return Amax{f["source"], f["partials"], f["by_row"], f["by_col"], f["history"], f["reset"]};
    }
    if (kind == "Cast") {
      return Cast{f["source"],       f["straight"], f["transposed"],
                  f["power_of_two"], f["headroom"], f["observed"]};
    }
    throw std::logic_error("unknown step " + kind);
  }

  py::object value_;
  const std::vector<std::string>& regions_;
};

}  // namespace

Schedule read_schedule(std::string name, py::handle steps, std::vector<std::string> regions,
                       py::handle inputs, py::handle outputs) {
  return {std::move(name), regions, Fields(steps, regions).list<Step>(),
          Fields(inputs, regions).list<View>(), Fields(outputs, regions).list<View>()};
}

}  // namespace fp8overlap
