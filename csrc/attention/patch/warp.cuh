// What a warp keeps in every pass: its job, its rows' buffer and its visit to the current slab.
#pragma once

#include "attention/patch/stages.cuh"
#include "attention/patch/weights.cuh"

namespace jax_na::attention::patch {

template <int kRowVectors, typename OwnJob = Variant::Job>
struct Warp {
  using Cursor = ColumnCursor<Variant::Bias>;

  // Block `blockIdx.x` takes one job for one head of rows.
  __device__ __forceinline__ Warp(const Variant::Schedule& schedule, const Inputs& inputs,
                                  Variant::Job::State& state)
      : Warp(schedule, inputs, state, kRowsAreKeys ? inputs.kv_heads : inputs.heads) {}

  __device__ __forceinline__ Warp(const Variant::Schedule& schedule, const Inputs& inputs,
                                  Variant::Job::State& state, int heads)
      : schedule(schedule),
        inputs(inputs),
        head(blockIdx.x % heads),
        score(inputs.score, blockIdx.y, head * (inputs.heads / heads)),
        job(schedule, state, blockIdx.x / heads, head * (inputs.heads / heads)),
        rows(shared_address(memory) + schedule.plan.rows_at),
        slabs(schedule.plan, shared_address(memory) + schedule.plan.list_at) {
    list_tokens(0);
  }

  __device__ __forceinline__ void list_tokens(int slab) const {
    if constexpr (!kTensorCopies) slabs.template list_tokens<false>(schedule, job.seams(slab));
  }

  __device__ __forceinline__ SlabExtent extent(const Stage& stage) const {
    if constexpr (!kSweeps) return job.extent(stage);
    return {};
  }

  // Returns how many runs of a slab's tokens this warp copies.
  __device__ __forceinline__ int runs() const { return kTensorCopies ? 0 : slabs.runs(); }

  __device__ __forceinline__ int first_column_head() const {
    const int members = inputs.heads / inputs.kv_heads;
    return kRowsAreKeys ? head * members : head / members;
  }

  // Once this warp's copies have arrived: waits for the other warps' too, if it reads any.
  __device__ __forceinline__ void share_copies() const {
    if (kTensorCopies && !kAdditional) return __syncwarp();
    __syncthreads();
  }

  // Call this before a slab's copies start.
  __device__ __forceinline__ void follow_seams(int slab) const {
    if constexpr (!kTensorCopies) {
      if (schedule.plan.seams_move && job.seams_move())
        slabs.template list_tokens<true>(schedule, job.seams(slab));
    }
  }

  __device__ __forceinline__ bool is_at_edge() const {
    if constexpr (kSized) return job.edges.is_edge();
    return false;
  }

  __device__ __forceinline__ bool is_outside(int item) const {
    if constexpr (kSized) return job.edges.is_outside(item);
    return false;
  }

  // Leaves out the rows outside their batch item, which only get zeros.
  __device__ __forceinline__ RowTokens rows_to_read(int item) const {
    RowTokens own = job.rows(item);
    if constexpr (kSized)
      own.inside[0] = job.edges.has_row(item, 0), own.inside[1] = job.edges.has_row(item, 1);
    return own;
  }

  // Starts the copies of a stage.
  template <typename Pass>
  __device__ __forceinline__ void fetch(Pass& pass, const Stage& stage, uint32_t buffer) const {
    if constexpr (kSized) job.edges.fetch(schedule, job.patch(), stage.item);
    pass.fetch(stage, buffer);
  }

  // Whether its visit changes from one stage to the next.
  __device__ __forceinline__ bool moves() const { return kVisitsMove || job.slabs > 1; }

  __device__ __forceinline__ void go_to(const Stage& stage, int query_head) {
    visit = job.visit(stage, query_head);
    if constexpr (kSized) {
      const RowTokens own = rows_to_read(stage.item);
      if (!__any_sync(kAllLanes, own.inside[0] || own.inside[1])) visit.steps = 0;
      if (is_at_edge()) edge_mask = job.edges.mask(schedule.plan, job.footprint(stage.slab));
    }
    if (kHasSlots) pairs.slots.visit(schedule.plan, job.patch(), job.footprint(stage.slab));
  }

  __device__ __forceinline__ Scores bias(int step) const {
    Scores terms = visit.bias.read(schedule, inputs.rpb, step);
    if (is_at_edge()) edge_mask.apply(schedule, step, terms);
    return terms;
  }

  // Calls act(step, columns, bias) for each step of the visit, with the next step's bias on its
  // way.
  template <int kUnroll, typename Action>
  __device__ __forceinline__ void for_each_step(uint32_t buffer, Action act) const {
    Cursor cursor(schedule.plan, visit, buffer);
    Scores ahead = bias(0);
#pragma unroll kUnroll
    for (int step = 0; step < visit.steps; ++step) {
      const Scores now = ahead;
      ahead = bias(min(step + 1, visit.steps - 1));
      act(step, cursor.next(), now);
    }
  }

  // The rest is for the passes whose rows are queries.

  __device__ __forceinline__ void fetch_queries(int vector, int item) const {
    const RowTokens tokens = rows_to_read(item);
    rows.fetch(vector, inputs.query, head, tokens);
    if constexpr (kPairs) pairs.prefetch_queries(inputs, tokens, head);
  }

  __device__ __forceinline__ void open_queries(int item) {
    if constexpr (kPairs) pairs.open_queries(inputs, job.rows(item), head);
  }

  // Starts the copies of the first `runs` runs of the keys and values, and of all their codes.
  // They come `from` the Inputs or the Tangents.
  template <typename Source>
  __device__ __forceinline__ void fetch_keys(const Source& from, const Stage& stage,
                                             uint32_t buffer, int kv_head, int runs) const {
    if (kTensorCopies || is_outside(stage.item)) return;
    const SlabExtent slab = extent(stage);
    slabs.fetch(0, runs, slab, buffer, from.key, from.value, kv_head);
    if (kHasKeyCodes) slabs.fetch_words(slab, buffer, inputs.score.key_codes, 1);
  }

  // Call this once the warp's copies have arrived.
  __device__ __forceinline__ Hidden settle_keys(const Stage& stage, uint32_t buffer) const {
    if (kHidesKeys) return slabs.template erase_hidden<!kPairs>(extent(stage), buffer);
    share_copies();
    return Hidden::kNone;
  }

  // Without kMasks, the slab must have no hidden key, unless kPairs.
  template <bool kMasks = true>
  __device__ __forceinline__ StepTerms terms(int step, const StepColumns& columns,
                                             const Scores& bias) const {
    StepTerms found = {bias};
    if constexpr (kMasks && kHidesKeys && !kPairs) add_key_mask(found.bias, columns.tails);
    if constexpr (kPairs) pairs.add_for_queries(schedule, inputs.score, step, columns.tails, found);
    return found;
  }

  const Variant::Schedule& schedule;
  const Inputs& inputs;
  const int head;
  const PatchScore score;
  OwnJob job;
  const RowBuffer<Element, kDim, kRowVectors> rows;
  const SlabLoader slabs;
  Ring ring;  // takes its place if kTensorCopies
  Visit<Variant::Bias> visit;
  WindowMask edge_mask;  // used only if kSized
  PairTerms pairs;       // used only if kPairs
};

}  // namespace jax_na::attention::patch
