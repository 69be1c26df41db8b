// The unfused operations: dot products into an array of slots, and sums weighted by such an array.
#include "attention/patch/launch.cuh"
#include "attention/patch/warp.cuh"

namespace jax_na::attention::patch {
namespace {

// Of a slab's two vectors, only the first is in use.
template <typename V>
class UnfusedPass {
  using T = typename V::Element;

 public:
  using W = Warp<V, 1>;

  __device__ __forceinline__ UnfusedPass(W& warp, Unfused which)
      : w_(warp), which_(which), members_(warp.inputs.heads / warp.inputs.kv_heads) {
    w_.go_to(0, 0);
  }

  __device__ __forceinline__ Stage next(const Stage& stage) const {
    return w_.job.next(stage, by_keys() ? members_ : 1);
  }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = w_.inputs;
    if (stage.opens_item()) {
      const RowTokens rows = w_.job.rows(stage.item);
      if (which_ == Unfused::kProducts) w_.rows.fetch(0, in.query, w_.head, rows);
      if (!by_keys()) w_.pairs.prefetch_queries(in, rows, w_.head);
    }
    w_.follow_seams(stage.slab);
    const SlabExtent slab = w_.job.extent(stage);
    const int head = by_keys() ? w_.head * members_ + stage.member : w_.head / members_;
    const Vectors& columns = by_keys() ? in.query : in.key;
    w_.slabs.template fetch<1>(0, w_.slabs.runs(), slab, buffer, columns, columns, head);
    if (by_keys()) w_.slabs.fetch_words(slab, buffer, in.score.slot_origins + head, in.heads);
  }

  __device__ __forceinline__ void settle(const Stage&, uint32_t) const { __syncthreads(); }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.job.slabs > 1) w_.go_to(stage.slab, 0);
    if (!stage.opens_item()) return;
    if (which_ == Unfused::kProducts) w_.rows.load(0, queries_);
    if (!by_keys()) w_.open_queries(stage.item);
    sums_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    const float scale = __ldg(w_.inputs.score.scale);
    if (which_ == Unfused::kProducts) return take_steps<Unfused::kProducts>(buffer, scale);
    if (by_keys()) {
      take_steps<Unfused::kSumForKeys>(buffer, scale);
    } else {
      take_steps<Unfused::kSumForQueries>(buffer, scale);
    }
    if (!next(stage).opens_item()) return;
    store_rows<T>(sums_, {scale, scale}, by_keys() ? w_.inputs.key : w_.inputs.query, w_.head,
                  w_.job.rows(stage.item));
  }

 private:
  __device__ __forceinline__ bool by_keys() const { return which_ == Unfused::kSumForKeys; }

  template <Unfused kWhich>
  __device__ __forceinline__ void take_steps(uint32_t buffer, float scale) {
    w_.template for_each_step<2>(buffer, [&](int step, const StepColumns& at, const Scores& bias) {
      const StepTerms terms = find_slots<kWhich == Unfused::kSumForKeys>(step, at, bias);
      Scores x = {};
      if constexpr (kWhich == Unfused::kProducts) {
        add_dot_products(x, queries_, at.for_products);
        x.scale({scale, scale});
        write_slots<T>(w_.inputs.score.slots, terms, x);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const uint32_t slot = terms.slot[i / 4][i % 4];
          if (terms.is_visible(i)) x.at[i / 4][i % 4] = read_slot<T>(w_.inputs.score.slots, slot);
        }
        add_weighted(sums_, round_to<T>(x), at.for_sums);
      }
    });
  }

  template <bool kByKeys>
  __device__ __forceinline__ StepTerms find_slots(int step, const StepColumns& columns,
                                                  const Scores& bias) const {
    StepTerms terms = {bias};
    uint32_t origins[2][2] = {};
    if constexpr (kByKeys) {
      const uint32_t by_lane =
          load_shared_word(columns.for_sums + 2 * V::kVector - (lane_index() & 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) origins[i / 2][i % 2] = of_own_column(by_lane, i / 2, i % 2);
    }
    w_.pairs.slots.find(w_.schedule, step, terms, [&](int n, int i) {
      return kByKeys ? origins[n][i % 2] : w_.pairs.origin[i / 2];
    });
    return terms;
  }

  W& w_;
  const Unfused which_;
  const int members_;
  RowOperand<T, V::kDim> queries_;
  Accumulator<V::kDim> sums_;
};

// Runs the operation `which`, or `kWhich` if that is fixed.
template <typename V, bool kIsFixed, Unfused kWhich = Unfused{}>
__global__ __launch_bounds__(32 * V::kWarps,
                             1) void unfused_kernel(const __grid_constant__ Schedule schedule,
                                                    const __grid_constant__ Inputs inputs,
                                                    Unfused which, int heads) {
  extern __shared__ uint4 memory[];
  __shared__ JobState state;
  typename UnfusedPass<V>::W warp(schedule, inputs, state, memory, heads);
  UnfusedPass<V> pass(warp, kIsFixed ? kWhich : which);
  run_stages(warp, warp.job.length, memory, Stage{}, pass);
}

// One kernel for all three operations compiles sooner. A kernel for each needs fewer registers and
// runs up to a tenth faster, so bfloat16 gets those.
template <typename V>
auto kernel_for(Unfused which) {
  if constexpr (V::kArithmetic == Arithmetic::kBfloat16) {
    if (which == Unfused::kProducts) return unfused_kernel<V, true, Unfused::kProducts>;
    if (which == Unfused::kSumForKeys) return unfused_kernel<V, true, Unfused::kSumForKeys>;
    return unfused_kernel<V, true, Unfused::kSumForQueries>;
  } else {
    return unfused_kernel<V, false>;
  }
}

}  // namespace

cudaError_t launch_unfused(const Schedule& schedule, const Inputs& inputs, Unfused which,
                           cudaStream_t stream) {
  return with_variant<false>(schedule, inputs, stream, [&](auto variant) {
    using V = decltype(variant);
    if constexpr (V::kPairs && V::kDim <= 128 && !std::is_same_v<typename V::Element, Tf32>) {
      const int bytes = Warp<V, 1>::L::bytes(schedule.plan, warps_per_block(schedule.plan));
      const int heads = which == Unfused::kSumForKeys ? inputs.kv_heads : inputs.heads;
      return launch_jobs<Warp<V, 1>>(kernel_for<V>(which), {}, heads, bytes, stream, schedule,
                                     inputs, which, heads);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace jax_na::attention::patch
