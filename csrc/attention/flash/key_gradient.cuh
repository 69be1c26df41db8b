// The second backward pass: a tile of keys goes through the queries that see it, so dK and dV need
// no atomics. For a wide head, a warp's registers hold only one of them, or half of one. Each then
// takes a slice of the block or a launch. With kFormsDq, it is the only backward pass.
#include "attention/flash/pairs.cuh"

namespace jax_na::attention::flash {

__device__ __forceinline__ void clear_outside(Scores& x, const RowTokens& rows) {
  if (!rows.inside[0]) x.clear(0);
  if (!rows.inside[1]) x.clear(1);
}

// kParts slices divide the channels of each gradient.
template <bool kGivesKeys, bool kGivesValues, int kParts>
__device__ __forceinline__ bool backpropagate(const Call& call, const Tile& tile, Attempt attempt,
                                              Pipeline& pipeline) {
  constexpr int kOfKey = kDim / kParts, kOfValue = kValueDim / kParts;
  const int unit = kParts > 1 ? first_unit<kGivesKeys ? kOfKey : kOfValue>() : 0;
  Pairs pairs(call, tile, attempt, pipeline.warp);
  const int item = pairs.strip(0).item();
  Strips<Scores> weights, gradient;
  Strips<Sums<kOfKey>> d_key = {};
  Strips<Sums<kOfValue>> d_value = {};
  const uint32_t rows = pipeline.wait_for_rows();
  QueryProducts<kFormsDq ? kOfKey : 0> d_query(rows, pipeline.warp, !pairs.is_careful);
  const Dots<kGivesKeys> dots(rows, pipeline.warp);
  const bool has_outside = kFormsDq && tile.first[2] + kTileRows > call.schedule.axis[2].rows;
  const auto start = [&](const Stage& stage) {
    dots.start(weights, gradient, pipeline, pairs, stage);
  };
  const auto finish = [&](const Stage& stage) {
    const Extras& extras = stage.extras();
    const int first = item * kColumns + stage.first;
    const auto delta = of_entries(extras.delta + first);
    const auto normalizer = [&](int n, int i) {
      return Normalizer{of_entries(extras.shift + first)(n, i),
                        of_entries(extras.huge + first)(n, i)};
    };
    Strips<Chain> chain;
    dots.wait_for_first(weights, gradient, pipeline);
    if (kCapped && pairs.is_careful) pairs.hide(weights, stage, 0);
    for_each_strip([&](int s) {
      chain[s] = pairs.to_weights(s, stage, weights[s], pairs.bias(s, stage), normalizer,
                                  stage.has_huge());
    });
    // A quarantined query's NaN is in its delta.
    if (!kGivesKeys && pairs.is_careful) {
      for (Scores& own : weights)
        own.for_each([&](float& x, int n, int i) { x += 0 * delta(n, i); });
    }
    pairs.hide(weights, stage, 0);
    Strips<Weights> kept, of_logits, of_products;
    for_each_strip([&](int s) { kept[s] = pairs.round_and_drop(s, weights[s], stage); });
    if (kGivesKeys) {
      // This frees the slopes' registers, unless a term needs the gradients without them.
      if (!Terms::kSums) for_each_strip([&](int s) { chain[s].through_function(weights[s]); });
      pipeline.wait<0>();
      pin(gradient);
      for_each_strip([&](int s) {
        pairs.drop(s, gradient[s], stage);
        to_logit_gradients(
            gradient[s], weights[s], [&](int n, int i) { return -delta(n, i); },
            pairs.kept_factor());
      });
      if (pairs.is_careful || Terms::kCollects || kFormsDq) pairs.hide(gradient, stage, 0);
      if (has_outside) clear_outside(gradient[0], pairs.strip(0).tokens());
      pairs.accumulate(stage, chain, gradient);
      for_each_strip([&](int s) {
        pairs.for_each_term(s, stage, [&](auto& term, auto&, const Block& block) {
          term.store(block, stage.first, gradient[s]);
        });
        if (Terms::kSums) chain[s].through_function(gradient[s]);
        of_logits[s] = round_to<Element>(gradient[s]);
        chain[s].cap.apply(gradient[s]);
        of_products[s] = round_to<Element>(gradient[s]);
      });
    }
    if (kGivesValues) start_sums(d_value, kept, pairs.columns(stage, kDOut), stage.first, unit);
    if (kGivesKeys) start_sums(d_key, of_products, pairs.columns(stage, kQuery), stage.first, unit);
    if constexpr (kGivesKeys && kFormsDq) d_query.deposit(of_products[0]);
    if (!kGivesKeys || !Terms::kCollects || !pairs.adds_to_sums()) return;
    pipeline.wait_until_collected(stage);
    for_each_strip([&](int s) {
      pairs.for_each_term(s, stage, [&](auto& term, auto& staged, const Block& block) {
        term.deposit(staged, block, stage.first, of_logits[s]);
      });
    });
  };
  if constexpr (kGivesKeys && kFormsDq) {
    Stage stage;
    do {
      stage = pipeline.wait_for_stage();
      for_each_part(stage, pairs, start, finish);
      pipeline.finish(stage);
      pin(d_key), pin(d_value);
      d_query.finish_stage();
      forget(weights[0]), forget(gradient[0]);
    } while (!stage.is_last());
    d_query.finish_tile();
  } else {
    for_each_part(pipeline, pairs, start, finish);
  }
  if (kGivesKeys) pin(d_key);
  if (kGivesValues) pin(d_value);
  pipeline.release_rows();
  pairs.close();

  bool fails = d_query.is_quarantined;
  for_each_strip([&](int s) {
    // No key affects another, so hidden ones have gone through the stages like any other.
    RowTokens own = pairs.strip(s).tokens();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_hidden(call.inputs.score, own, half)) d_key[s].clear(half), d_value[s].clear(half);
    }
    fails |= screen(own, attempt, [&](int half) {
      return kGivesKeys ? is_finite<kOfKey>(d_key[s], half) : is_finite<kOfValue>(d_value[s], half);
    });
    const float scale = pairs.score.scale(), kept = pairs.kept_factor();
    const auto store = [&](const auto& sums, float factor, const Vectors& to) {
      store_rows<Element>(sums, {factor, factor}, from_unit(to, unit, tile.head), tile.head, own);
    };
    if (kGivesKeys) store(d_key[s], scale, call.arrays.d_key);
    if (kGivesValues) store(d_value[s], kept, call.arrays.d_value);
  });
  return fails;
}

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_flash_key_gradient(
    const __grid_constant__ Call call) {
  run_pass(call, [&](const Tile& tile, Attempt attempt, Pipeline& pipeline) {
    if constexpr (kSlices > 1 && kWantsKeys && kWantsValues) {
      return slice_index() == 0 ? backpropagate<true, false, 1>(call, tile, attempt, pipeline)
                                : backpropagate<false, true, 1>(call, tile, attempt, pipeline);
    } else {
      return backpropagate<kWantsKeys, kWantsValues, kSlices>(call, tile, attempt, pipeline);
    }
  });
}

}  // namespace jax_na::attention::flash
