// The steps of _schedule/steps.py, which explains them. They name memory by region and offset.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "host/matrix.h"

namespace fp8overlap {

// Where each region starts in one call. The last two are the scratch memory and the heap.
using Addresses = std::vector<uintptr_t>;

namespace steps {

struct View {
  int region = -1;  // Negative if the view is absent.
  int64_t offset = 0;
  Matrix shape;

  explicit operator bool() const { return region >= 0; }
  Matrix in(const Addresses& addresses) const {
    Matrix matrix = shape;
    if (*this) matrix.data = reinterpret_cast<char*>(addresses[region] + offset);
    return matrix;
  }
};

struct Operand {
  View data;
  View grid;
  Scales scales;

  explicit operator bool() const { return static_cast<bool>(data); }
  fp8overlap::Operand in(const Addresses& addresses) const {
    fp8overlap::Operand operand{data.in(addresses), scales};
    operand.scales.data = reinterpret_cast<float*>(grid.in(addresses).data);
    return operand;
  }
};

enum class Place { kPolled, kStreamed, kLocal };

struct Flag {
  Place place;
  int channel;
  int index;
};
using MaybeFlags = std::vector<std::optional<Flag>>;

struct Share {
  View source, target;
};
struct Product {
  Operand weight;
  View bias, out;
};
struct Target {
  Operand operand;
  View bounds;
  bool given = false;
};

struct Record {
  int event;
};
struct Await {
  int event;
};
struct Begin {
  std::vector<Share> shares;
  bool announce;
};
struct Finish {
  std::vector<View> outputs;
};
struct Push {
  int peer;
  View source, target;
};
struct Signal {
  int peer;
  Flag flag;
};
struct Wait {
  std::vector<Flag> flags;
};
struct Poll {
  std::vector<Flag> flags;
};
struct Exchange {};  // Run by torch.distributed, from Python.
struct Copy {
  View source, target;
};
struct Zero {
  View target;
};
struct Gemm {
  Operand x;
  Product product;
  View workspace, staging;
  bool fast_accum, accumulate, tokens_inner;
};
struct Fused {
  Operand x, own, wire;
  std::vector<Product> products;
  int64_t shard_rows, segment_rows, wire_stride;
  std::vector<int> order, bands;
  MaybeFlags waits, signals;
  int width;
  bool fast_accum;
};
struct Reduce {
  std::vector<Operand> parts;
  MaybeFlags waits;
  View bias, out;
};
struct Amax {
  Operand source;
  View partials, by_row, by_col, history, reset;
};
struct Cast {
  Operand source;
  Target straight, transposed;
  bool power_of_two;
  float headroom;
  View observed;
};
struct UpdateAmaxHistory {
  View history;
  std::vector<View> observed;
};

struct Step {
  int stream;
  std::variant<Record, Await, Begin, Finish, Push, Signal, Wait, Poll, Exchange, Copy, Zero, Gemm,
               Fused, Reduce, Amax, Cast, UpdateAmaxHistory>
      action;
};

struct Schedule {
  std::string name;
  std::vector<std::string> regions;
  std::vector<Step> steps;
  // The caller's own matrices.
  std::vector<View> inputs, outputs;
};

}  // namespace steps
}  // namespace fp8overlap
