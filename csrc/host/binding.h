// Turns the offsets of a schedule's matrices into the addresses of one call.
#pragma once

#include <vector>

#include "host/fields.h"
#include "host/matrix.h"

namespace fp8overlap {

// Where each region starts.
using Addresses = std::vector<uintptr_t>;
constexpr int kScratchRegion = 0, kHeapRegion = 1;

class Binding {
 public:
  // `heap_distances` has the bytes from this rank's heap to each rank's. Without it, a peer's
  // matrix gets the address of its twin on this rank.
  explicit Binding(const Addresses& addresses, const int64_t* heap_distances = nullptr)
      : addresses_(addresses), heap_distances_(heap_distances) {}

  // A bound copy of a matrix, a step or any part of one.
  template <typename T>
  T operator()(T value) const {
    bind(value);
    return value;
  }

  template <typename T>
  void bind_into(T& target, const T& value) const {
    bind(target = value);
  }

 private:
  template <typename T>
  void shift(T*& pointer, int region, int64_t further = 0) const {
    if (region == kAbsent) return;
    pointer =
        reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + addresses_[region] + further);
  }

  void bind(Matrix& matrix) const {
    const bool remote = matrix.rank >= 0 && heap_distances_;
    shift(matrix.data, matrix.region, remote ? heap_distances_[matrix.rank] : 0);
  }
  void bind(Operand& operand) const {
    bind(operand.data);
    shift(operand.scales.data, operand.scales.region);
  }
  template <typename T>
  void bind(std::vector<T>& list) const {
    for (T& item : list) bind(item);
  }
  template <typename T>
  void bind([[maybe_unused]] T& value) const {
    if constexpr (kHasFields<T>)
      value.for_each_field([this](const char*, auto& field) { bind(field); });
  }

  const Addresses& addresses_;
  const int64_t* heap_distances_;
};

}  // namespace fp8overlap
