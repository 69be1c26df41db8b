// Wrappers around Hopper's barriers, tensor copies and warpgroup products. Needs sm90a.
#pragma once

#include "common/fragments.cuh"

namespace jax_na {

// An mbarrier in shared memory.
struct Barrier {
  uint32_t at;

  __device__ __forceinline__ void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals));
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
  }

  // Arrives once, after all lanes have come here.
  __device__ __forceinline__ void arrive_for_warp() const {
    __syncwarp();
    asm volatile(
        "{.reg .pred one; elect.sync _|one, 0xffffffff;"
        "@one mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(at)
        : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until TMA has brought so many more bytes.
  __device__ __forceinline__ void expect(int bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }

  // Keeps the phase open until this thread's cp.async copies have landed.
  __device__ __forceinline__ void expect_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(at) : "memory");
  }

  __device__ __forceinline__ void wait(int parity) const {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(at),
        "r"(parity)
        : "memory");
  }
};

// Where a warp is in a ring. Every warp that uses the ring goes through all its slots.
class Cursor {
 public:
  __device__ __forceinline__ explicit Cursor(uint32_t barriers, uint32_t slot = 0,
                                             uint32_t parity = 0)
      : barriers_(barriers), slot_(slot), parity_(parity) {}

  // A slot's two barriers, for so many warps of consumers and of producers.
  __device__ __forceinline__ static void initialize(uint64_t (&two)[2], int warps,
                                                    int producers = 1) {
    Barrier{shared_address(two)}.initialize(producers);
    Barrier{shared_address(two + 1)}.initialize(warps);
  }

  __device__ __forceinline__ int slot() const { return slot_; }
  __device__ __forceinline__ Barrier full() const { return {barriers_ + 16 * slot_}; }
  __device__ __forceinline__ Barrier vacant() const { return {barriers_ + 16 * slot_ + 8}; }

  __device__ __forceinline__ void wait_until_full() const { full().wait(parity_); }
  __device__ __forceinline__ void wait_for_room() const { vacant().wait(parity_ ^ 1); }

  // A consumer warp calls this once its loads and products that read the slot have finished.
  __device__ __forceinline__ void release() const { vacant().arrive_for_warp(); }

  __device__ __forceinline__ void advance(int slots) {
    if (++slot_ == slots) slot_ = 0, parity_ ^= 1;
  }

 private:
  uint32_t barriers_, slot_, parity_;
};

// Shows this thread's stores in shared memory to TMA and the warpgroup products.
__device__ __forceinline__ void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Copies the map's box at a coordinate, innermost axis first. Outside the array it gives zeros.
__device__ __forceinline__ void copy_box(uint32_t to, const TensorMap& map, Barrier arrived,
                                         int channel, int x, int y, int z, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3,%4,%5,%6,%7}], [%2];" ::"r"(to),
      "l"(&map), "r"(arrived.at), "r"(channel), "r"(x), "r"(y), "r"(z), "r"(batch)
      : "memory");
}

// The addresses and the size are multiples of 16.
__device__ __forceinline__ void copy_bytes(uint32_t to, const void* from, int bytes,
                                           Barrier arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(arrived.at)
      : "memory");
}

// Starts to copy float32 from shared to global memory, or to add them there.
__device__ __forceinline__ void start_bulk_store(void* to, uint32_t from, int bytes, bool adds) {
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(from), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;");
}

__device__ __forceinline__ void wait_until_stores_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// These two order one block's bulk stores before those of another.
__device__ __forceinline__ void set_flag_after_stores(uint32_t* flag, uint32_t value) {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ __forceinline__ void wait_for_flag(const uint32_t* flag, uint32_t value) {
  for (uint32_t seen = ~value; seen != value;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Vectors in shared memory lie in panels of 64 channels, each [tokens][128 bytes] and swizzled.
// Those of 32 channels may lie in one panel with a pitch of 64 bytes instead.
constexpr int kPanelPitch = 128;

template <int kDim>
constexpr int kLeastPitch = kDim < kPanelChannels ? 2 * kDim : kPanelPitch;

template <int kTokens, int kPitch = kPanelPitch>
__device__ __forceinline__ uint64_t describe_panels(uint32_t at) {
  constexpr uint64_t kPanel = kTokens * kPitch >> 4, kEightTokens = 8 * kPitch >> 4;
  constexpr uint64_t kSwizzle = kPitch == kPanelPitch ? 1 : 2;
  return at >> 4 | kPanel << 16 | kEightTokens << 32 | kSwizzle << 62;
}

// A second factor whose blocks of 8 x 8 are all the same 128 bytes.
__device__ __forceinline__ uint64_t describe_ones(uint32_t at) { return at >> 4; }

// Waits until at most `kPending` of the most recent groups of products are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Products come in groups. A fragment that one of them adds to is pinned before the group opens.
__device__ __forceinline__ void open_products() { asm volatile("wgmma.fence.sync.aligned;"); }

__device__ __forceinline__ void close_products() {
  asm volatile("wgmma.commit_group.sync.aligned;");
}

// Starts c = a b, or with `add` c += a b, over a depth of 16. The numbers of one column of b lie
// side by side in shared memory, or with kByRows those of one row. With kByColumns, so do those of
// one column of a.
// clang-format off
#define JAX_NA_4(c, n) "+f"(c.at[n][0]), "+f"(c.at[n][1]), "+f"(c.at[n][2]), "+f"(c.at[n][3])
#define JAX_NA_8(c, n) JAX_NA_4(c, n), JAX_NA_4(c, n + 1)
#define JAX_NA_32(c, n) JAX_NA_8(c, n), JAX_NA_8(c, n + 2), JAX_NA_8(c, n + 4), JAX_NA_8(c, n + 6)
#define JAX_NA_FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define JAX_NA_FIRST_16 JAX_NA_FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define JAX_NA_FIRST_32 JAX_NA_FIRST_16 \
    ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAX_NA_FIRST_64 JAX_NA_FIRST_32 \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JAX_NA_PRODUCT(type, n, add, sums, factors, rest) \
    "{.reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." \
    type "." type " {" sums "}, " factors ", add, 1, 1, " rest ";}"
#define JAX_NA_FROM_SHARED(T, type, n, sums, factors, add_at, orders_at, ...)                    \
  template <bool kByColumns = false, bool kByRows = false>                                       \
  __device__ __forceinline__ void wgmma(T, Accumulator<n>& c, uint64_t a, uint64_t b, int add) { \
    asm volatile(JAX_NA_PRODUCT(type, n, add_at, sums, factors, orders_at) : __VA_ARGS__         \
        : "l"(a), "l"(b), "r"(add), "n"(int{kByColumns}), "n"(int{kByRows}));                    \
  }
#define JAX_NA_FROM_REGISTERS(T, type, n, sums, factors, add_at, order_at, ...)                  \
  template <bool kByRows>                                                                        \
  __device__ __forceinline__ void wgmma(T, Accumulator<n>& c, const uint32_t (&a)[4],            \
                                        uint64_t b, int add = true) {                            \
    asm volatile(JAX_NA_PRODUCT(type, n, add_at, sums, factors, order_at) : __VA_ARGS__          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(int{kByRows}));      \
  }
#define JAX_NA_PRODUCTS(T, type)                                                                 \
  JAX_NA_FROM_SHARED(T, type, 8, "%0,%1,%2,%3", "%4, %5", "%6", "%7, %8", JAX_NA_4(c, 0))        \
  JAX_NA_FROM_SHARED(T, type, 32, JAX_NA_FIRST_16, "%16, %17", "%18", "%19, %20",                \
                     JAX_NA_8(c, 0), JAX_NA_8(c, 2))                                             \
  JAX_NA_FROM_SHARED(T, type, 64, JAX_NA_FIRST_32, "%32, %33", "%34", "%35, %36",                \
                     JAX_NA_32(c, 0))                                                            \
  JAX_NA_FROM_SHARED(T, type, 128, JAX_NA_FIRST_64, "%64, %65", "%66", "%67, %68",               \
                     JAX_NA_32(c, 0), JAX_NA_32(c, 8))                                           \
  JAX_NA_FROM_REGISTERS(T, type, 8, "%0,%1,%2,%3", "{%4,%5,%6,%7}, %8", "%9", "%10",             \
                        JAX_NA_4(c, 0))                                                          \
  JAX_NA_FROM_REGISTERS(T, type, 16, JAX_NA_FIRST_8, "{%8,%9,%10,%11}, %12", "%13", "%14",       \
                        JAX_NA_8(c, 0))                                                          \
  JAX_NA_FROM_REGISTERS(T, type, 32, JAX_NA_FIRST_16, "{%16,%17,%18,%19}, %20", "%21", "%22",    \
                        JAX_NA_8(c, 0), JAX_NA_8(c, 2))                                          \
  JAX_NA_FROM_REGISTERS(T, type, 64, JAX_NA_FIRST_32, "{%32,%33,%34,%35}, %36", "%37", "%38",    \
                        JAX_NA_32(c, 0))                                                         \
  JAX_NA_FROM_REGISTERS(T, type, 128, JAX_NA_FIRST_64, "{%64,%65,%66,%67}, %68", "%69", "%70",   \
                        JAX_NA_32(c, 0), JAX_NA_32(c, 8))
JAX_NA_PRODUCTS(Float16, "f16")
JAX_NA_PRODUCTS(Bfloat16, "bf16")
// clang-format on

// Starts scores = the dot product of each of the warpgroup's 64 rows with each of kColumns
// vectors, or with `add` scores += that. The rows lie in panels of kRows tokens, and it takes
// kTaken channels of each.
template <typename T, int kDim, int kRows, int kPitch = kPanelPitch, int kTaken = kPanelChannels,
          int kColumns>
__device__ __forceinline__ void start_dot_products(Accumulator<kColumns>& scores, uint32_t rows,
                                                   uint32_t columns, bool add = false) {
  const uint64_t a = describe_panels<kRows, kPitch>(rows);
  const uint64_t b = describe_panels<kColumns, kPitch>(columns);
  pin(scores);
  open_products();
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    const int panel = k / 4 * kPanelPitch / 16, within = k % 4 * 2;
    if (16 * (k % 4) < kTaken)
      wgmma(T{}, scores, a + panel * kRows + within, b + panel * kColumns + within, add || k);
  }
  close_products();
}

// This warp's 16 of a warpgroup's rows, which lie in panels of kRows tokens.
template <int kRows, int kPitch = kPanelPitch, typename T, int kDim>
__device__ __forceinline__ void load_panels(Operand<T, kDim>& to, uint32_t rows) {
  const int row = warp_index() % 4 * 16 + lane_index() % 16;
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    const int unit = (k % 4 * 2 + lane_index() / 16) ^ row % 8 / (kPanelPitch / kPitch);
    load_matrices(to.at[k], rows + (k / 4 * kRows + row) * kPitch + 16 * unit);
  }
}

// Starts dot products for rows in registers, which spares shared memory a third of its reads.
template <int kPitch = kPanelPitch, typename T, int kDim, int kColumns>
__device__ __forceinline__ void start_dot_products(Accumulator<kColumns>& scores,
                                                   const Operand<T, kDim>& rows, uint32_t columns,
                                                   bool add = false) {
  const uint64_t b = describe_panels<kColumns, kPitch>(columns);
  pin(scores);
  open_products();
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k)
    wgmma<false>(T{}, scores, rows.at[k], b + k / 4 * kPanelPitch / 16 * kColumns + k % 4 * 2,
                 add || k);
  close_products();
}

// Starts sum += each row's weighted sum of kColumns vectors.
template <typename T, int kDim, int kColumns>
__device__ __forceinline__ void start_weighted_sum(Accumulator<kDim>& sum,
                                                   const Operand<T, kColumns>& weights,
                                                   uint32_t columns) {
  constexpr int kPitch = kLeastPitch<kDim>;
  const uint64_t b = describe_panels<kColumns, kPitch>(columns);
  pin(sum);
  open_products();
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k) wgmma<true>(T{}, sum, weights.at[k], b + k * kPitch);
  close_products();
}

// Starts totals += the sum of each row's weights.
template <typename T, int kColumns>
__device__ __forceinline__ void start_totals(Accumulator<8>& totals,
                                             const Operand<T, kColumns>& weights, uint32_t ones) {
  pin(totals);
  open_products();
#pragma unroll
  for (const auto& words : weights.at) wgmma<false>(T{}, totals, words, describe_ones(ones));
  close_products();
}

// Starts a weighted sum and its totals from zero, for weights that lie in a panel in shared memory,
// as one vector for each column. `totals` gets the weights' own sums, from `ones`.
template <typename T, int kColumns, int kDim>
__device__ __forceinline__ void start_transposed_sums(Accumulator<kDim>& sum,
                                                      Accumulator<8>& totals, uint32_t weights,
                                                      uint32_t columns, uint32_t ones) {
  const uint64_t a = describe_panels<kColumns>(weights), b = describe_panels<kColumns>(columns);
  forget(sum), forget(totals);
  open_products();
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k)
    wgmma<true, true>(T{}, sum, a + k * kPanelPitch, b + k * kPanelPitch, k);
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k)
    wgmma<true, false>(T{}, totals, a + k * kPanelPitch, describe_ones(ones), k);
  close_products();
}

}  // namespace jax_na
