// The steps of _schedule/steps.py, expert_steps.py and model_steps.py, which explain them. Fields
// have the same names, and None becomes an absent matrix or flag. Each step's `queue` is defined
// beside its kernel.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "host/fields.h"
#include "host/matrix.h"

namespace fp8overlap {

class Context;

// _schedule/steps.py has the same limits, and its builder holds schedules to them.
constexpr int kMaxStores = 8;
constexpr int kMaxOutputs = 20;
constexpr int kMaxFusedWeights = 4;
constexpr int kMaxExperts = 1024;

namespace steps {

enum class Place { kAbsent = -1, kPolled, kStreamed, kLocal };

enum class Pattern { kGather, kScatter, kOneShot, kTwoShot };

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };

enum class Result { kValue, kXGrad, kFactorGrad };

struct Flag {
  Place place = Place::kAbsent;
  int channel = 0;
  int index = 0;

  explicit operator bool() const { return place != Place::kAbsent; }
};

template <typename T>
using List = std::vector<T>;

// clang-format off
#define FO_PART(Name, list) struct Name { FO_FIELDS(list) }
#define FO_STEP(Name, list)                      \
  struct Name {                                  \
    static constexpr const char* kName = #Name;  \
    FO_FIELDS((int, stream) list)                \
    void queue(const Context& context) const;    \
  }

FO_PART(Segments, (Matrix, first)(int64_t, repeats)(int64_t, period));
FO_PART(Store, (Matrix, source)(Matrix, target));
FO_PART(Move, (Segments, source)(Segments, target));
FO_PART(Product, (Operand, weight)(Matrix, bias)(Matrix, out));
FO_PART(Shard, (Operand, source)(List<Segments>, destinations)(Matrix, scales)(Flag, wait)
               (Flag, signal));
FO_PART(Tiling, (int, tile_n)(List<int>, bands));
FO_PART(Variant, (int, id)(int, tile_tokens)(int, tile_n)(int, splits));
FO_PART(Normalized, (Matrix, x)(Matrix, weight)(Matrix, bias)(bool, zero_centered)(Matrix, mean)
                    (Matrix, rstd));
FO_PART(Activated, (int, activation)(Matrix, x)(Matrix, factor)(Matrix, grad)(int, result));
// Python's union: one of the three is present.
FO_PART(Source, (Operand, stored)(Normalized, normalized)(Activated, activated));
FO_PART(AmaxJob, (Source, source)(Matrix, partials)(Matrix, by_row)(Matrix, by_col));
FO_PART(Target, (Operand, operand)(Matrix, bounds)(bool, given));
FO_PART(Guess, (Matrix, bounds)(float, headroom));
FO_PART(CastJob, (Source, source)(Target, rowwise)(Target, columnwise)(Matrix, sums)
                 (float, headroom)(Matrix, observed)(Guess, corrects));
FO_PART(Groups, (int, num_groups)(int, size)(Matrix, ends)(Matrix, choices)(int, top_k));
FO_PART(Stack, (Operand, operand)(int, rows)(bool, in_panels));
FO_PART(Spread, (Matrix, rows)(Operand, target));
FO_PART(Ids, (Matrix, matrix)(int, num_experts)(int, first));
FO_PART(FewRows, (int, tile_rows)(Ids, ids));
FO_PART(ScaleJob, (Matrix, scales)(Groups, groups)(Matrix, target));
FO_PART(Heads, (Matrix, x)(Matrix, grad)(Matrix, out)(Matrix, weight)(Matrix, weight_sums));

FO_STEP(RecordEvent, (int, event));
FO_STEP(WaitEvent, (int, event));
FO_STEP(Begin, (List<Store>, stores)(Flag, announce));
FO_STEP(Share, (List<Store>, stores)(Flag, announce));
FO_STEP(Finish, (List<Matrix>, outputs)(int, num_channels));
FO_STEP(Copy, (Matrix, source)(Matrix, target));
FO_STEP(Signal, (int, peer)(Flag, flag));
FO_STEP(StreamWaitFlag, (List<Flag>, flags));
FO_STEP(KernelWaitFlag, (List<Flag>, flags));
FO_STEP(Exchange, (int, distance)(Matrix, source)(Matrix, target));
FO_STEP(SmallCollective, (int, pattern)(Operand, source)(Operand, out)(Matrix, bias)
                         (List<int>, rows)(int, channel)(bool, is_call));
FO_STEP(Zero, (Matrix, target));
FO_STEP(Repack, (List<Move>, moves)(bool, accumulate));
FO_STEP(Gemm, (Operand, x)(Product, product)(Matrix, workspace)(Matrix, staging)(bool, fast_accum)
              (bool, accumulate)(bool, tokens_inner)(Variant, variant));
FO_STEP(FusedGemm, (List<Shard>, shards)(List<Operand>, weights)(List<Matrix>, biases)
                   (Tiling, tiling)(bool, fast_accum)(float, patience_us));
FO_STEP(Reduce, (List<Operand>, parts)(List<Flag>, waits)(Matrix, bias)(Matrix, out)
                (float, patience_us));
FO_STEP(Rescale, (Operand, source)(Matrix, factors)(Matrix, bias)(Matrix, out)(bool, accumulate));
FO_STEP(SetScalar, (Matrix, target)(float, value));
FO_STEP(SmallCast, (Matrix, source)(Operand, target)(bool, given)(bool, power_of_two));
FO_STEP(RowCast, (Source, source)(Operand, target)(bool, power_of_two)(Matrix, end)
                 (Spread, spread));
FO_STEP(Amax, (List<AmaxJob>, jobs)(Matrix, history)(Matrix, reset));
FO_STEP(Cast, (List<CastJob>, jobs)(bool, power_of_two));
FO_STEP(NormStatistics, (Normalized, norm)(float, eps)(Matrix, partials));
FO_STEP(NormGradient, (Normalized, norm)(Matrix, grad)(Matrix, residual)(Matrix, out)
                      (Matrix, weight_sums)(Matrix, bias_sums));
FO_STEP(SumRows, (List<Store>, sums)(bool, accumulate));
FO_STEP(UpdateAmaxHistory, (Matrix, history)(List<Matrix>, observed));
FO_STEP(NormCast, (Normalized, norm)(float, eps)(Operand, target));
FO_STEP(SplitGemm, (Operand, x)(List<Product>, products)(Matrix, addend)(int, tile_n)(int, splits)
                   (int, prefetched_steps));
FO_STEP(Attend, (Matrix, query)(Matrix, keys)(Matrix, values)(Matrix, mask)(Matrix, out)
                (int, kv_heads)(float, scale)(bool, in_clusters)(Matrix, key)(Matrix, value)
                (Matrix, position)(int64_t, first_position));
FO_STEP(Route, (Ids, ids)(Matrix, ends)(Matrix, rows)(Matrix, choices)(Matrix, counts));
FO_STEP(CheckOffsets, (Matrix, offsets)(Matrix, ends)(Matrix, out));
FO_STEP(SpreadRows, (Operand, source)(Spread, spread));
FO_STEP(LargestScales, (List<ScaleJob>, jobs));
FO_STEP(GroupCast, (Operand, source)(Groups, groups)(Stack, target));
FO_STEP(GroupedGemm, (Operand, x)(Stack, weight)(Matrix, ends)(Matrix, out)(bool, fast_accum)
                     (bool, hopper)(FewRows, few_rows)(int, first_col));
FO_STEP(GroupedWeightGrad, (Stack, grad)(Stack, x)(Matrix, ends)(Matrix, out)(bool, fast_accum)
                           (bool, hopper)(bool, accumulate));
FO_STEP(ActivationGradient, (Activated, source)(Matrix, end)(Matrix, choices)(Matrix, weights)
                            (Operand, value)(List<Operand>, grads)(Matrix, weight_grads));
FO_STEP(Combine, (Matrix, source)(Matrix, rows)(Matrix, weights)(Matrix, out));
FO_STEP(RotateHeads, (List<Heads>, parts)(int, head_dim)(Matrix, cos)(Matrix, sin)
                     (bool, pairs_neighbours)(float, eps)(bool, zero_centered));
FO_STEP(LogSumExp, (Matrix, logits)(Matrix, targets)(Matrix, totals)(Matrix, chosen));
FO_STEP(LogSumExpGradient, (Matrix, logits)(Matrix, targets)(Matrix, totals)(Matrix, totals_grad)
                           (Matrix, chosen_grad)(Matrix, out));
// clang-format on

}  // namespace steps
}  // namespace fp8overlap
