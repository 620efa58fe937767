// The Hopper instructions that cuda::ptx lacks. CuTe has them, but is no part of the toolkit, and
// the build has to work without a network.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "kernels/numbers.cuh"

namespace fp8overlap::sm90 {

namespace ptx = cuda::ptx;

constexpr int kSharedBytes = 227 << 10;  // The most that a block may have.

// Tells the compiler that a value is the same across the warp. What depends only on such values
// goes into uniform registers, from which WGMMA and TMA take their descriptors.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }
__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

// True in one lane of a whole warp, and always in the same.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void cluster_sync() {
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
}

// A block's shared memory must outlive its partners' accesses there. This publishes nothing, so it
// does not wait for the block's stores.
__device__ __forceinline__ void cluster_exit() {
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();
}

// A barrier of the block other than that of __syncthreads(), for that many threads in all.
__device__ __forceinline__ void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ __forceinline__ void wait_barrier(uint64_t& barrier, uint32_t parity) {
  while (!ptx::mbarrier_try_wait_parity(&barrier, parity)) {
  }
}

// For long waits, which should leave shared memory to the others.
__device__ __forceinline__ void sleep_on_barrier(uint64_t& barrier, uint32_t parity) {
  constexpr uint32_t kLongestSleepNs = 50000;
  while (!ptx::mbarrier_try_wait_parity(&barrier, parity, kLongestSleepNs)) {
  }
}

__device__ __forceinline__ void expect_bytes(uint64_t& barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 bytes);
}

// A warp's place in a ring of stages.
struct StageCursor {
  int index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int num_stages) {
    if (++index == num_stages) index = 0, parity ^= 1;
  }
  __device__ __forceinline__ void skip(uint32_t count, uint32_t num_stages) {
    parity ^= (index + count) / num_stages % 2;
    index = (index + count) % num_stages;
  }
};

// A warp arrives once at the barrier's twin in each of the cluster's blocks. cuda::ptx would add a
// cluster-wide release fence, which a reader handing a stage back does not need.
__device__ __forceinline__ void arrive_in_blocks(uint64_t& barrier, uint32_t num_blocks) {
  asm volatile(
      "{.reg .b32 twin; .reg .pred p; setp.lt.u32 p, %1, %2; mapa.shared::cluster.u32 twin, %0, %3;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(shared_address(&barrier)),
      "r"(threadIdx.x % 32), "r"(num_blocks), "r"(threadIdx.x % num_blocks)
      : "memory");
}

// Four floats at the same place in a block of the cluster.
__device__ __forceinline__ float4 load_in_block(const float* at, uint32_t block) {
  float4 values;
  asm volatile(
      "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %4, %5;"
      " ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [twin];}"
      : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
      : "r"(shared_address(at)), "r"(block)
      : "memory");
  return values;
}

// A warp fills up to kCount floats. `source` is the lane's first, and `remaining` counts those
// that exist from there on.
template <int kCount>
__device__ __forceinline__ void copy_floats_async(float* target, const float* source,
                                                  int64_t stride, int remaining) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; i += 32, source += 32 * stride) {
    if (i >= remaining || (kCount % 32 && i + lane >= kCount)) continue;
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target + i + lane)),
        "l"(source)
        : "memory");
  }
}

__device__ __forceinline__ void add_in_memory(float2* target, float2 pair) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(pair.x), "f"(pair.y)
               : "memory");
}

__device__ __forceinline__ void prefetch_to_l1(const void* at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}
__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
// Into L2.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int col, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col),
               "r"(row)
               : "memory");
}

// Loads a box that is read only once, and should leave L2 to others.
__device__ __forceinline__ void stream_box(void* to, const CUtensorMap& map, int col, int row,
                                           uint64_t& loaded) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], policy;}" ::"r"(shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(shared_address(&loaded))
      : "memory");
}

// The next two are for a whole warp, of which one lane acts. They hide that from the compiler,
// which would take the branch for a reason not to use uniform registers in the loop around it.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int col, int row,
                                          const void* from, int evicts_first) {
  asm volatile(
      "{.reg .pred p, hint, plain; .reg .b64 policy; elect.sync _|p, 0xffffffff;"
      " setp.ne.and.b32 hint|plain, %4, 0, p; createpolicy.fractional.L2::evict_first.b64 policy;"
      " @hint cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], "
      "[%3], policy;"
      " @plain cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];}" ::"l"(
          &map),
      "r"(col), "r"(row), "r"(shared_address(from)), "r"(evicts_first)
      : "memory");
}
__device__ __forceinline__ void arrive_once(uint64_t& barrier) {
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::
          "r"(shared_address(&barrier))
      : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
__device__ __forceinline__ void store_matrices(void* row, uint4 values) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w)
      : "memory");
}

// Describes rows of 128 bytes in shared memory with the 128-byte swizzle: 1024 bytes from one group
// of eight rows to the next. The low bits count 16 bytes, so adding to it moves the address.
__device__ __forceinline__ uint64_t matrix_descriptor(const void* rows) {
  constexpr uint64_t kFixed = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1 << 16;
  return kFixed | (shared_address(rows) & 0x3ffff) / 16;
}
__device__ __forceinline__ uint64_t rows_on(uint64_t descriptor, int rows) {
  return descriptor + rows * (kBlock / 16);
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across this point.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// clang-format off
// Operands 0 to 2 are the descriptors and the flag, so each width's list extends the one before.
#define FO_NAMES_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define FO_NAMES_32 FO_NAMES_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define FO_NAMES_64 FO_NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define FO_NAMES_96 FO_NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define FO_NAMES_128 FO_NAMES_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define FO_NAMES_160 FO_NAMES_128 ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82"
#define FO_NAMES_192 FO_NAMES_160 ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define FO_NAMES_256 FO_NAMES_192 \
  ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114" \
  ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"
#define FO_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FO_SIXTEEN(i) FO_FOUR(i), FO_FOUR(i + 4), FO_FOUR(i + 8), FO_FOUR(i + 12)
#define FO_SUMS_16 FO_FOUR(0), FO_FOUR(4)
#define FO_SUMS_32 FO_SIXTEEN(0)
#define FO_SUMS_64 FO_SUMS_32, FO_SIXTEEN(16)
#define FO_SUMS_96 FO_SUMS_64, FO_SIXTEEN(32)
#define FO_SUMS_128 FO_SUMS_96, FO_SIXTEEN(48)
#define FO_SUMS_160 FO_SUMS_128, FO_SIXTEEN(64)
#define FO_SUMS_192 FO_SUMS_160, FO_SIXTEEN(80)
#define FO_SUMS_256 FO_SUMS_192, FO_SIXTEEN(96), FO_SIXTEEN(112)

#define FO_WGMMA(width, k, types, more)                                                  \
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, %2, 0;"                              \
               " wgmma.mma_async.sync.aligned.m64n" #width k ".f32." types               \
               " {" FO_NAMES_##width "}, %0, %1, keep, 1, 1" more ";}"                   \
               : "+l"(a), "+l"(b), "+r"(keep), FO_SUMS_##width)

// sums = a @ b.T for 64 rows, `width` columns and 32 bytes of K, added to the sums if `keep`.
#define FO_DEFINE_WGMMA(width)                                                           \
  template <Type kA, Type kB>                                                            \
  __device__ __forceinline__ void wgmma(float (&sums)[width / 2], uint64_t a,            \
                                        uint64_t b, int keep) {                          \
    if constexpr (kA == Type::kBF16) FO_WGMMA(width, "k16", "bf16.bf16", ", 0, 0");      \
    else if constexpr (kA == Type::kFP16) FO_WGMMA(width, "k16", "f16.f16", ", 0, 0");   \
    else if constexpr (kA == Type::kE5M2) FO_WGMMA(width, "k32", "e5m2.e4m3", "");       \
    else if constexpr (kB == Type::kE5M2) FO_WGMMA(width, "k32", "e4m3.e5m2", "");       \
    else FO_WGMMA(width, "k32", "e4m3.e4m3", "");                                        \
  }
FO_DEFINE_WGMMA(16)
FO_DEFINE_WGMMA(32)
FO_DEFINE_WGMMA(64)
FO_DEFINE_WGMMA(96)
FO_DEFINE_WGMMA(128)
FO_DEFINE_WGMMA(160)
FO_DEFINE_WGMMA(192)
FO_DEFINE_WGMMA(256)
// clang-format on

// The same for a stage's 128 bytes of K, or for those of its quarters from `first` to before `end`.
template <Type kA, Type kB, int kCount>
__device__ __forceinline__ void multiply_stage(float (&sums)[kCount], uint64_t a, uint64_t b,
                                               bool keep, int first = 0, int end = 4) {
#pragma unroll
  for (int k = first; k < end; ++k) wgmma<kA, kB>(sums, a + 2 * k, b + 2 * k, keep || k);
}

// Calls `action` with tags of the operands' types: one 16-bit type, or FP8 with at most one E5M2.
template <bool kWide, typename Action>
__device__ __forceinline__ void with_operand_types(Type a, Type b, Action action) {
  if constexpr (kWide) {
    with_16_bit_type(a, [&](auto type) { action(type, type); });
  } else if (a == Type::kE5M2) {
    action(TypeTag<Type::kE5M2>{}, TypeTag<Type::kE4M3>{});
  } else if (b == Type::kE5M2) {
    action(TypeTag<Type::kE4M3>{}, TypeTag<Type::kE5M2>{});
  } else {
    action(TypeTag<Type::kE4M3>{}, TypeTag<Type::kE4M3>{});
  }
}

// Adds a WGMMA's result to the sums, with scales for the lane's two rows and for every column.
template <int kCount>
__device__ __forceinline__ void add_scaled(float* sums, const float (&part)[kCount], float2 rows,
                                           const float* col_scales) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float2 cols = reinterpret_cast<const float2*>(col_scales)[i + threadIdx.x % 4];
    sums[i] += part[i] * (rows.x * cols.x), sums[i + 1] += part[i + 1] * (rows.x * cols.y);
    sums[i + 2] += part[i + 2] * (rows.y * cols.x), sums[i + 3] += part[i + 3] * (rows.y * cols.y);
  }
}

}  // namespace fp8overlap::sm90
