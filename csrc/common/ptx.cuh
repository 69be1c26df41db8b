// Thin wrappers around the PTX instructions that sm80 and later cards share.
#pragma once

namespace jax_na {

constexpr uint32_t kAllLanes = ~0u;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename Record>
__device__ __forceinline__ Record& in_shared(uint32_t at) {
  return *static_cast<Record*>(__cvta_shared_to_generic(at));
}

// The same value, marked as equal in all lanes so that branches on it need no reconvergence.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Returns the sum of x over the lanes that differ only in their bits from kFirst up to kEnd.
template <int kEnd, int kFirst = 1>
__device__ __forceinline__ float sum_over_lanes(float x) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) x += __shfl_xor_sync(kAllLanes, x, bit);
  return x;
}

// The same value, which the compiler must now keep in a register. It otherwise derives addresses
// from the thread's index anew in every stage, at about a quarter of a stage's instructions.
__device__ __forceinline__ uint32_t keep(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// The same value, whose terms the compiler cannot move back into the loop that uses it.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// Starts a copy from global to shared memory. Where `read` is false it writes zeros and ignores
// `from`; where `write` is false it does nothing. L2 fetches the whole line, because the rest of
// it belongs to the next head, which another block is about to read.
__device__ __forceinline__ void copy_async(uint32_t to, const uint4* from, bool read,
                                           bool write = true) {
  asm volatile(
      "{.reg .pred ignore, write; setp.eq.b32 ignore, %2, 0; setp.ne.b32 write, %3, 0;"
      "@write cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore;}" ::"r"(to),
      "l"(from), "r"(int{read}), "r"(int{write}));
}

__device__ __forceinline__ void copy_async(uint32_t to, const uint2* from, bool read, bool write) {
  if (!write) return;
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(read ? 8 : 0));
}

__device__ __forceinline__ void copy_async(uint32_t to, const float* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(read ? 4 : 0));
}

// Reads the first `bytes` of a unit, and writes zeros for the rest.
__device__ __forceinline__ void copy_bytes_async(uint32_t to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

// One 16-byte store; the compiler would split a plain assignment into four.
__device__ __forceinline__ void store_if(bool write, uint4* to, const uint32_t (&words)[4]) {
  asm volatile(
      "{.reg .pred write; setp.ne.b32 write, %0, 0;"
      "@write st.global.v4.b32 [%1], {%2,%3,%4,%5};}" ::"r"(int{write}),
      "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Brings a cache line into L1.
__device__ __forceinline__ void touch(const void* line) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

__device__ __forceinline__ void bring_into_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void close_group_of_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most `kPending` of the most recent groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_groups_of_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ uint32_t load_shared_word(uint32_t at) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(at));
  return word;
}

// Writes 16 bytes: the word, and then zeros.
__device__ __forceinline__ void store_shared_unit(uint32_t at, uint32_t first) {
  asm volatile("st.shared.v4.b32 [%0], {%1,0,0,0};" ::"r"(at), "r"(first));
}

__device__ __forceinline__ uint2 load_shared_pair(uint32_t at) {
  uint2 pair;
  asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(pair.x), "=r"(pair.y) : "r"(at));
  return pair;
}

__device__ __forceinline__ void store_shared_pair(uint32_t at, int2 pair) {
  asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(at), "r"(pair.x), "r"(pair.y));
}

__device__ __forceinline__ void load_shared(float (&four)[4], uint32_t at) {
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
               : "r"(at));
}

__device__ __forceinline__ void load_matrices(uint32_t (&r)[2], uint32_t at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(at));
}

__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], uint32_t at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(at));
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&r)[4], uint32_t at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(at));
}

__device__ __forceinline__ void store_matrices(uint32_t at, const uint32_t (&r)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(at), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    (&in_shared<uint32_t>(__shfl_sync(kAllLanes, at, 8 * i + lane_index() / 4)))[lane_index() % 4] =
        r[i];
#endif
}

// Transposes 8 x 8 entries of 16 bits.
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// c += a b, with a 16 x 16 and b 16 x 8.
template <typename T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (std::is_same_v<T, Float16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// c += a b in TF32, with a 16 x 4 whose rows are all alike, and b 4 x 8.
__device__ __forceinline__ void mma_tf32(float (&c)[4], float a, uint32_t b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%4}, {%5}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a)), "r"(b));
}

// c += a b in TF32, with any a of 16 x 8, and b 8 x 8.
__device__ __forceinline__ void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ float to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return __uint_as_float(rounded & 0xffffe000u);
}

template <typename T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ __forceinline__ float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Float16>) {
    float2 wide;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(pair));
    return wide;
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

template <typename T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  uint32_t sum;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80), "r"(b));
  }
  return sum;
}

// Beside a NaN, the other number counts as the smaller one.
template <typename T>
__device__ __forceinline__ uint32_t min_of_pairs(uint32_t a, uint32_t b) {
  uint32_t least;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("min.f16x2 %0, %1, %2;" : "=r"(least) : "r"(a), "r"(b));
  } else {
    asm("min.bf16x2 %0, %1, %2;" : "=r"(least) : "r"(a), "r"(b));
  }
  return least;
}

// Compares two pairs of float16, and gives that type's one or zero for each.
__device__ __forceinline__ uint32_t ones_where_equal(uint32_t a, uint32_t b) {
  uint32_t ones;
  asm("set.eq.f16x2.f16x2 %0, %1, %2;" : "=r"(ones) : "r"(a), "r"(b));
  return ones;
}

// Fills the low 16 bits with the sign of one byte of `low`, and the high ones likewise.
__device__ __forceinline__ uint32_t spread_signs(uint32_t low, uint32_t high, int byte) {
  uint32_t signs;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(signs) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return signs;
}

// sum + term * log2(e). Rounding towards zero keeps the lowest finite term from becoming -inf.
__device__ __forceinline__ float add_in_base_2(float sum, float term) {
  return __fmaf_rz(term, kLog2E, sum);
}

__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_inverse(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace jax_na
