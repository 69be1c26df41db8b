// Joins the results of a step's parts. The block with the number of a part takes that share of its
// tile's output.
#include "attention/flash/step.cuh"
#include "common/runs.cuh"

namespace jax_na::attention::flash {

constexpr int kThreads = 256, kElements = 16 / sizeof(Element);
using Unit = Run<Element, kElements>;

// The online softmax over some of the parts, for one unit of one row.
struct Joined {
  float top = -FLT_MAX, total = 0, sums[kElements] = {};

  __device__ __forceinline__ void add(const Joined& other) {
    const float high = fmaxf(top, other.top);
    const float own = fast_exp2((top - high) * kLog2E);
    const float its = fast_exp2((other.top - high) * kLog2E);
    top = high, total = own * total + its * other.total;
#pragma unroll
    for (int i = 0; i < kElements; ++i) sums[i] = own * sums[i] + its * other.sums[i];
  }

  __device__ __forceinline__ Joined of_lane(int lanes) const {
    const auto fetch = [=](float x) { return __shfl_xor_sync(kAllLanes, x, lanes); };
    Joined other = {fetch(top), fetch(total)};
#pragma unroll
    for (int i = 0; i < kElements; ++i) other.sums[i] = fetch(sums[i]);
    return other;
  }

  __device__ __forceinline__ static Joined read(const ForwardArrays& from, uint32_t row, int unit) {
    const auto of = [&](const Vectors& array) {
      return elements_of<Element>(__ldg(array.data + unit_index(array, row, 0, unit)));
    };
    const Unit out = of(from.out), rest = sizeof(Element) == 2 ? of(from.remainder) : Unit{};
    Joined part = {__ldg(from.lse + row), fast_exp2(__ldg(from.lse_remainder + row) * kLog2E)};
#pragma unroll
    for (int i = 0; i < kElements; ++i) part.sums[i] = part.total * (out[i] + rest[i]);
    return part;
  }

  __device__ __forceinline__ void write(const ForwardArrays& to, uint32_t row, int unit) const {
    const auto store = [&](const Vectors& array, const Unit& x) {
      store_if(array.data != nullptr, array.data + unit_index(array, row, 0, unit), x.words);
    };
    const float factor = total == 0 ? 0 : fast_inverse(total);
    const Unit out = Unit::of([&](int i) { return sums[i] * factor; });
    store(to.out, out);
    store(to.remainder, Unit::of([&](int i) { return sums[i] * factor - out[i]; }));
    const float rest = __fmul_rn(fast_log2(total), kLn2), lse = top + rest;
    if (unit == 0 && to.lse) to.lse[row] = lse;
    if (unit == 0 && to.lse_remainder) to.lse_remainder[row] = total == 0 ? 0 : top - lse + rest;
  }
};

extern "C" __global__ __launch_bounds__(kThreads) void jax_na_flash_merge(
    const __grid_constant__ Step step, const __grid_constant__ ForwardArrays to) {
  const StepTile tile = static_cast<const StepTile*>(step.first_tiles)[blockIdx.x];
  if (tile.parts < 2) return;
  const int units = to.out.head_units, all = tile.rows * units;
  const int share = (all + tile.parts - 1) / tile.parts, end = min(all, share * (tile.part + 1));
  int ways = 1;  // lanes that go through the parts of one unit
  while (ways < min(tile.parts, 32) && 2 * ways * share <= kThreads) ways *= 2;
  const int way = threadIdx.x % ways;
  for (int first = share * tile.part; first < end; first += kThreads / ways) {
    const int own = first + threadIdx.x / ways, row = own / units, unit = own % units;
    Joined joined;
#pragma unroll 4
    for (int part = own < end ? way : tile.parts; part < tile.parts; part += ways)
      joined.add(Joined::read(step.of_parts, tile.vector_of_part(step, part, row), unit));
    for (int lanes = 1; lanes < ways; lanes *= 2) joined.add(joined.of_lane(lanes));
    if (own < end && way == 0) joined.write(to, tile.vector(step, row), unit);
  }
}

}  // namespace jax_na::attention::flash
