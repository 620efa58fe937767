// Casts a matrix, or an activation's result, with scales that each row finds by itself. The bits
// are those of amax.cu and cast.cu.
#include "cuda/context.h"
#include "kernels/groups.cuh"
#include "kernels/rows.cuh"
#include "kernels/sources.cuh"

namespace fp8overlap {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int octets_of(Type type) { return 8 / size_of(type); }

struct RowCastParams {
  steps::Activated source;  // A stored matrix is its `x`.
  Operand target;
  steps::Spread spread;
  bool activates, power_of_two;
  RowWalk walk;
};

// The first three are regular, and do only what they say.
enum class Kind { kStored, kActivated, kSpread, kAny };

// Turns a part of a row of `x` into that of the result.
template <Type kType, int kCount, bool kRegular>
__device__ __forceinline__ void activate_part(RowPart<kType, kCount, kRegular>& part,
                                              const steps::Activated& source, int row, int chunk) {
  RowPart<kType, kCount, kRegular> factors;
  factors.load_factor(source, row, chunk);
  with_activation(source.activation, [&](auto activation) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (!part.is_used(n, source.x.cols)) break;
      Octet<kType>& x = part.octets[n];
      Octet<kType>& factor = factors.octets[n];
      x.forget_values(), factor.forget_values();
      x = Octet<kType>::from([&](int i) { return activate<activation()>(x[i]).value * factor[i]; });
    }
  });
}

template <Type kType, Kind kKind>
__global__ void __launch_bounds__(kMaxThreads)
    row_cast(const __grid_constant__ RowCastParams params) {
  constexpr bool kRegular = kKind != Kind::kAny;
  const bool activates = kRegular ? kKind == Kind::kActivated : params.activates;
  const bool spreads = kRegular ? kKind == Kind::kSpread : bool(params.spread.rows);
  __shared__ float warps[32];
  // The experts' GEMM for few rows, which follows, can fetch its weights meanwhile.
  if (spreads || (activates && params.walk.end)) launch_dependents();
  wait_for_prerequisites();
  launch_dependents();
  const int row = params.walk.row();
  if (row < 0) return;
  // A token's first 32 rows travel beside its values, one in each lane.
  const Matrix& rows = params.spread.rows;
  const int top_k = spreads ? rows.cols : 0, lane = threadIdx.x % 32;
  const int own_row = lane < top_k ? *rows.at<int>(row, lane) : kNoRow;
  const auto for_each_row = [&](auto put) {
    if (!spreads || params.target.data) put(params.target, row);
#pragma unroll 1
    for (int choice = 0; choice < top_k; ++choice) {
      const int to = choice < 32 ? __shfl_sync(~0u, own_row, choice) : *rows.at<int>(row, choice);
      if (to >= 0) put(params.spread.target, to);
    }
  };
  const Operand& like = spreads ? params.spread.target : params.target;
  RowPart<kType, octets_of(kType), kRegular> part;
  float amax = 0;
  params.walk.run<kRegular>(
      [&](int chunk) {
        part.load(params.source.x, row, chunk);
        if (activates) activate_part(part, params.source, row, chunk);
      },
      [&] { amax = larger(amax, largest_of(part.octets)); },
      [&] {
        if (like.scales.scaling == Scaling::kRow) amax = combine_row(amax, warps, largest_of_warp);
      },
      [&](int chunk) { part.store(like, amax, params.power_of_two, chunk, for_each_row); });
}

}  // namespace

void steps::RowCast::queue(const Context& context) const {
  const bool activates = !source.stored.data;
  if (source.normalized.x || source.activated.grad || (activates && spread.rows)) {
    throw std::logic_error("a row cast computes no norm and no gradient, and spreads only tokens");
  }
  RowCastParams params{source.activated, target, spread, activates, power_of_two};
  const Matrix& x = params.source.x = matrix_of(source);
  with_type(x.type, [&](auto type) {
    if constexpr (is_fp8(type())) {
      throw std::logic_error("a row cast takes no FP8 source");
    } else {
      const RowLaunch rows({x, params.source.factor, target.data, spread.target.data}, end,
                           octets_of(type()), kMaxThreads);
      const auto kernel = !rows.is_regular ? row_cast<type(), Kind::kAny>
                          : activates      ? row_cast<type(), Kind::kActivated>
                          : spread.rows    ? row_cast<type(), Kind::kSpread>
                                           : row_cast<type(), Kind::kStored>;
      params.walk = rows.walk;
      launch(kernel, "casting rows", rows.grid, context.stream, params);
    }
  });
}

}  // namespace fp8overlap
