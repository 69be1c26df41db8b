// The first backward pass when the rpb or baked slots are differentiated: dQ, the statistics, and
// their gradients.
//
// All tiles of a job have the same geometry, so a warp sums the gradient of its logits over them in
// registers. To make that possible for a halo of several slabs, this pass takes one slab at a time
// through the whole job, and parks the unfinished dQ in global memory between slabs.

#include "attention/exact_sum.cuh"
#include "attention/patch/query_patch.cuh"

namespace jax_na::attention::patch {

template <bool kCareful>
class RpbPass {
  using T = Element;
  static constexpr bool kLoops = kHasSlots || kCareful;  // a step's code is too long to repeat
  // What a lane parks for each row, in units of 16 bytes: dQ, and then the mean key in T.
  static constexpr int kOfGradient = kDim / 16, kUnits = kParkedWords / 16;

 public:
  using W = typename QueryPatch<kCareful>::W;

  __device__ __forceinline__ RpbPass(W& warp, Attempt, const QueryGradientArrays& arrays,
                                     const RpbGradientArrays& rpb)
      : w_(warp),
        patch_(warp, arrays),
        rpb_(rpb),
        unparked_(shared_address(memory) + warp.schedule.plan.parked_at +
                  warp_index() * kParkedBytes + lane_index() * 16) {}

  __device__ __forceinline__ void run(uint32_t) {
    for (int slab = 0; slab < w_.job.slabs; ++slab) {
      begin_slab(slab);
      run_stages<kCareful>(w_, w_.job.length, Stage{0, 0, slab}, *this);
      if constexpr (kBakesSlots) add_to_slots(slab);
      __syncthreads();
      if (!kBakesSlots || rpb_.sums.counters) end_slab(slab, reinterpret_cast<float*>(memory));
    }
  }

  __device__ __forceinline__ void begin_slab(int slab) {
    if (slab > 0) {
      // The last slab's sums went through the same shared memory.
      __syncthreads();
      w_.list_tokens(slab);
    }
    if (!kVisitsMove) w_.go_to({0, 0, slab}, w_.head);
#pragma unroll
    for (Scores& sum : sums_) sum = {};
  }

  __device__ __forceinline__ Stage next(Stage stage) const {
    ++stage.item;
    return stage;
  }

  // A warp that starts many copies at once stalls until most have arrived, and this pass has too
  // few warps to hide that. So it leaves some of a prefetched slab's runs to compute().
  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) {
    patch_.fetch_rows(stage.item, stage.slab > 0);
    if (stage.slab > 0) {
      for_each_parked(stage.item, [this](int half, int k, float4* parked, bool inside) {
        copy_async(unparked(half, k), reinterpret_cast<const uint4*>(parked), inside);
      });
      for_own_summary(stage.item, [this](int half, float4* parked, bool inside) {
        copy_async(unparked_summary(half), reinterpret_cast<const uint4*>(parked), inside);
      });
    }
    const bool ahead = !kLoops && !kTensorCopies && stage.item > 0 && w_.schedule.plan.buffers == 2;
    const int gaps = ahead ? max(w_.visit.steps / 2 - 1, 0) : 0;
    fetched_runs_ = max(w_.runs() - gaps, min(w_.runs(), 1));
    fetched_buffer_ = buffer;
    patch_.fetch_columns(stage, buffer, fetched_runs_);
  }

  __device__ __forceinline__ void settle(const Stage& stage, uint32_t buffer) const {
    w_.settle_keys(stage, buffer);
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (kVisitsMove) w_.go_to(stage, w_.head);
    patch_.clear();
    if (stage.slab > 0) {
      for_each_parked(stage.item, [this](int half, int k, float4*, bool) {
        float four[4];
        load_shared(four, unparked(half, k));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (k < kOfGradient) {
            patch_.d_query.at[2 * k + i / 2][2 * half + i % 2] = four[i];
          } else if (is_of_mean(k, i)) {
            const float2 pair = widen_pair<T>(__float_as_uint(four[i]));
            float* mean = &patch_.mean_key.at[4 * (k - kOfGradient) + i][2 * half];
            mean[0] = pair.x, mean[1] = pair.y;
          }
        }
      });
      RowSummary rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float four[4];
        load_shared(four, unparked_summary(half));
        rows[half] = {four[0], four[1], four[2], __float_as_uint(four[3])};
      }
      patch_.sums = RowSums<T>(rows);
    }
    patch_.load_rows(stage.item, stage.slab > 0);
    if (stage.slab == 0) patch_.backpropagate_additional(stage.item);
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    if constexpr (kLoops) {
      add_steps_in_a_loop(stage, buffer);
    } else {
      add_steps_in_pairs(stage, buffer);
    }
    if (stage.slab + 1 == w_.job.slabs) return patch_.finish(stage, buffer);
    if (stage.slab == 0) patch_.store_statistics(w_.job.rows(stage.item));
    park(stage.item);
  }

  // Pairs with the same column-minus-row offset share an rpb entry. Adds them up within the warp
  // in a fixed order, then into the rpb's exact sums.
  __device__ __forceinline__ void end_slab(int slab, float* memory) const {
    const Plan& plan = w_.schedule.plan;
    const Patch& patch = w_.job.patch();
    const Footprint footprint = w_.job.footprint(slab);
    if (footprint.steps == 0 || (kProducer && warp_index() == consumer_warps())) return;
    int reach[kAxes], extent[kAxes], diagonals = 1;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      reach[a] = (1 << plan.axis[a].log_patch) - 1;
      extent[a] = footprint.extent[a] + reach[a];
      diagonals *= extent[a];
    }
    const int pitch = plan.line_floats;
    float* lines = memory + warp_index() * 8 * pitch;
#pragma unroll 1
    for (int i = lane_index(); i < 8 * pitch; i += 32) lines[i] = 0;
    float* rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int corner = 0;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        corner = corner * extent[a] + reach[a] - row_position(plan, patch, half, a);
      }
      rows[half] = lines + lane_index() / 4 * pitch + corner;
    }
    add_rows_to_line(footprint, extent, rows);
    __syncwarp();

#pragma unroll 1
    for (int diagonal = lane_index(); diagonal < diagonals; diagonal += 32) {
      float sum = 0;
#pragma unroll
      for (int line = 0; line < 8; ++line) sum += lines[line * pitch + diagonal];
      if (sum == 0) continue;
      int entry = plan.rpb_size / 2;
#pragma unroll
      for (int a = kAxes - 1, rest = diagonal; a >= 0; rest /= extent[a], --a) {
        const int offset = patch.axis[a].lead + footprint.begin[a] + rest % extent[a] - reach[a];
        entry += offset * plan.axis[a].rpb_step;
      }
      // Masked pairs sum to zero unless an input is NaN, and they can lie outside the rpb.
      if (entry >= 0 && entry < plan.rpb_size) {
        add_exactly(rpb_.sums, rpb_head(plan, w_.head) * plan.rpb_size + entry, sum);
      }
    }
  }

 private:
  // The job has one tile of some batch items, and sums of its own for that tile's slots.
  template <typename Own = W>
  __device__ __forceinline__ void add_to_slots(int slab) const {
    const Own& w = w_;
    if (!rpb_.d_slots) return;
    float* sums = rpb_.d_slots + uint64_t{rpb_.slots} * w.job.part();
    const RowTokens rows = w.job.rows(0);
    uint32_t origins[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = rows.token[half] % w.schedule.plan.rows * w.inputs.heads + w.head;
      origins[half] = rows.inside[half] ? __ldg(w.inputs.score.slot_origins + row) : 0;
    }
    SlotIndex index;
    index.visit(w.schedule.plan, w.job.patch(), w.job.footprint(slab));
#pragma unroll 1
    for (int step = 0; step < w.visit.steps; ++step) {
      StepTerms terms = {w.bias(step)};
      index.find(w.schedule, step, terms, [&](int, int i) { return origins[i / 2]; });
      read_sum(step, w.visit.steps - 1).for_each([&](float sum, int n, int i) {
        if (!terms.is_visible(4 * n + i)) return;
        sums[terms.slot[n][i]] = kCareful ? sums[terms.slot[n][i]] + sum : sum;
      });
    }
  }

  // Whether word i of unit k, which comes after dQ, belongs to the mean key. That may end within a
  // unit.
  __device__ __forceinline__ static bool is_of_mean(int k, int i) {
    return kMeanKeys && 4 * (k - kOfGradient) + i < kDim / 8;
  }

  __device__ __forceinline__ void park(int item) const {
    for_each_parked(item, [this](int half, int k, float4* parked, bool inside) {
      float four[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (k < kOfGradient) {
          four[i] = patch_.d_query.at[2 * k + i / 2][2 * half + i % 2];
        } else if (is_of_mean(k, i)) {
          const float* mean = &patch_.mean_key.at[4 * (k - kOfGradient) + i][2 * half];
          four[i] = __uint_as_float(round_pair<T>(mean[0], mean[1]));
        }
      }
      if (inside) __stcg(parked, make_float4(four[0], four[1], four[2], four[3]));
    });
    const auto summary = [this](int half) {
      if constexpr (kMeanKeys) return RowSummary{patch_.sums.total(half)};
      return patch_.sums.summary(half, kCapped);
    };
    const RowSummary upper = summary(0), lower = summary(1);
    for_own_summary(item, [&](int half, float4* parked, bool inside) {
      const RowSummary row = half ? lower : upper;
      if (inside) __stcg(parked, {row.sum, row.saturation, row.weight, __uint_as_float(row.key)});
    });
  }

  // Steps go in pairs, so that one's latency hides behind the other. A step that is left over adds
  // to the last sum, which is free then. So its code stands once, and not after each pair.
  __device__ __forceinline__ void add_steps_in_pairs(const Stage& stage, uint32_t buffer) {
    typename W::Cursor cursor(w_.schedule.plan, w_.visit, buffer);
    const auto add_step = [&](int sum, int step) {
      add_to_sum(sum, patch_.backpropagate(stage.slab, step, cursor.next(), w_.bias(step)));
    };
#pragma unroll
    for (int step = 0; step < kSummedSteps; step += 2) {
      if (step + 1 < w_.visit.steps) {
        add_step(step, step);
        add_step(step + 1, step + 1);
        if (!kTensorCopies && fetched_runs_ < w_.runs()) {
          patch_.fetch_run(next(stage), fetched_buffer_, fetched_runs_++);
        }
      }
    }
    if (w_.visit.steps & 1) add_step(kSummedSteps - 1, w_.visit.steps - 1);
  }

  // Registers cannot be indexed, so each step looks for its sum.
  __device__ __forceinline__ void add_steps_in_a_loop(const Stage& stage, uint32_t buffer) {
    w_.template for_each_step<1>(buffer, [&](int step, const StepColumns& at, const Scores& bias) {
      const Scores gradient = patch_.backpropagate(stage.slab, step, at, bias);
#pragma unroll
      for (int candidate = 0; candidate < kSummedSteps; ++candidate) {
        if (opaque(step) == candidate) add_to_sum(candidate, gradient);
      }
    });
  }

  __device__ __forceinline__ void add_to_sum(int step, const Scores& gradient) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums_[step].at[i / 4][i % 4] += gradient.at[i / 4][i % 4];
  }

  // `rows` has the place in the quad's line of each row's first column. This runs once a slab, so
  // it is a loop: unrolled, it would be half of the kernel's code.
  __device__ __forceinline__ void add_rows_to_line(const Footprint& footprint,
                                                   const int (&extent)[kAxes],
                                                   float* const (&rows)[2]) const {
    const int first =
        w_.schedule.plan.coordinates_at + 16 * footprint.first_step + lane_index() % 4 * 2;
    const int last = footprint.steps - 1;
    int2 ahead[2] = {read_pair(w_.schedule, first), read_pair(w_.schedule, first + 8)};
#pragma unroll 1
    for (int step = 0; step <= last; ++step) {
      const int columns[4] = {ahead[0].x, ahead[0].y, ahead[1].x, ahead[1].y};
      int at[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int a = 0; a < kAxes; ++a)
          at[i] = at[i] * extent[a] + unpack_coordinate(columns[i], a);
      }
#pragma unroll
      for (int n = 0; n < 2; ++n)
        ahead[n] = read_pair(w_.schedule, first + 16 * min(step + 1, last) + 8 * n);
      const Scores sum = read_sum(step, last);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        __syncwarp();  // a quad's two rows meet on the same diagonals
        float before[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          before[i] = columns[i] != kPaddingColumn ? rows[half][at[i]] : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (columns[i] != kPaddingColumn)
            rows[half][at[i]] = before[i] + sum.at[i / 2][2 * half + i % 2];
        }
      }
    }
  }

  __device__ __forceinline__ Scores read_sum(int step, int last) const {
    const bool is_left_over = !kLoops && step == last && step % 2 == 0;
    const int index = is_left_over ? kSummedSteps - 1 : step;
    Scores found = sums_[0];
#pragma unroll
    for (int i = 8; i < 8 * kSummedSteps; ++i) {
      float& x = found.at[i / 4 % 2][i % 4];
      x = index == i / 8 ? sums_[i / 8].at[i / 4 % 2][i % 4] : x;
    }
    return found;
  }

  // Visits the places in the workspace of this lane's units.
  template <typename Action>
  __device__ __forceinline__ void for_each_parked(int item, Action act) const {
    const RowTokens rows = w_.job.rows(item);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4* row = parked_row(rows.token[half]);
#pragma unroll
      for (int k = 0; k < kUnits; ++k)
        act(half, k, row + 4 * k + lane_index() % 4, rows.inside[half]);
    }
  }

  // Visits the places of the summaries of a quad's two rows, which its first two lanes move.
  template <typename Action>
  __device__ __forceinline__ void for_own_summary(int item, Action act) const {
    const RowTokens rows = w_.job.rows(item);
    const int half = lane_index() % 4;
    if (half >= 2) return;
    act(half, parked_summary(half ? rows.token[1] : rows.token[0]),
        half ? rows.inside[1] : rows.inside[0]);
  }

  __device__ __forceinline__ float4* parked_row(uint32_t token) const {
    const uint32_t number = token * w_.inputs.heads + w_.head;
    return reinterpret_cast<float4*>(rpb_.partial_d_query + int64_t{number} * 16 * kUnits);
  }

  // The summaries follow all the rows, which keeps those aligned.
  __device__ __forceinline__ float4* parked_summary(uint32_t token) const {
    const uint32_t tokens = w_.inputs.query_tokens;
    return reinterpret_cast<float4*>(rpb_.partial_d_query +
                                     int64_t{tokens} * w_.inputs.heads * 16 * kUnits) +
           (w_.head * tokens + token);
  }

  // Where those values wait in shared memory on their way back.
  __device__ __forceinline__ uint32_t unparked(int half, int k) const {
    return unparked_ + (2 * k + half) * 32 * 16;
  }

  __device__ __forceinline__ uint32_t unparked_summary(int half) const {
    return unparked(0, kUnits) + (lane_index() / 4 * 2 + half - lane_index()) * 16;
  }

  W& w_;
  QueryPatch<kCareful> patch_;
  const RpbGradientArrays& rpb_;
  const uint32_t unparked_;
  int fetched_runs_;
  uint32_t fetched_buffer_;
  Scores sums_[kSummedSteps];
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_rpb_gradient(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ QueryGradientArrays arrays,
    const __grid_constant__ RpbGradientArrays rpb) {
  run_attempts<RpbPass>(schedule, inputs, arrays, rpb);
}

}  // namespace jax_na::attention::patch
