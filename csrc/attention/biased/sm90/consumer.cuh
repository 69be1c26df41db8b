// What a warpgroup of consumers does in every pass: it follows its notes through the stages.
#pragma once

#include "attention/biased/sm90/rings.cuh"

namespace jax_na::attention::biased::sm90 {

using TileScores = Accumulator<kTileTokens>;

// Of two neighbouring columns, that of entry [n][i].
__device__ __forceinline__ float one_of(float2 two, int i) { return i % 2 ? two.y : two.x; }

// A stage that has arrived, with the start of this warpgroup's note.
struct Stage {
  uint32_t at;
  uint64_t columns;
  bool is_plain;
};

template <typename T, int kDim, bool kOwnsKeys>
class Consumer {
 public:
  // A stage has few instructions besides its pairs', so the offsets into it are worked out once.
  __device__ __forceinline__ Consumer(const Problem& problem, Rings& rings, int group)
      : problem(problem), rings(rings), group(group) {
    const Share place(rings.schedule, 0, group);
    pair_ = uniform(Rings::tile_offset<kDim>(place.down, 0));
    bias_ = keep(rings.bias_offset<kDim>(place.across) + own_bias());
  }

  const Problem& problem;
  Rings& rings;
  const int group;

  // Calls act(stage) for each stage of the job in which this warpgroup has something to do. `act`
  // waits for its products.
  template <typename Action>
  __device__ __forceinline__ void for_each_stage(Action act) {
    uint4 start;
    do {
      rings.stages.wait_until_full();
      const uint32_t at = rings.stage();
      start = reinterpret_cast<const uint4&>(in_shared<Header>(at).notes[group]);
      if (__any_sync(kAllLanes, start.x | start.y))
        act(Stage{at, start.x | uint64_t{start.y} << 32, bool(__any_sync(kAllLanes, start.w))});
      rings.stages.release();
      rings.stages.advance(rings.schedule.stages);
    } while (!__any_sync(kAllLanes, start.z));
  }

  __device__ __forceinline__ void release_own() {
    rings.own.release();
    rings.own.advance(rings.schedule.own_stages);
  }

  // One of the two tiles of this warpgroup's row.
  __device__ __forceinline__ uint32_t tile(const Stage& stage, int array) const {
    return stage.at + pair_ + array * kTileBytes<kDim>;
  }

  __device__ __forceinline__ static void start_products(TileScores& to, uint32_t own,
                                                        uint32_t others) {
    start_dot_products<T, kDim, kTileTokens, kLeastPitch<kDim>>(to, own, others);
  }

  __device__ __forceinline__ Pairs pairs(const Stage& stage) const {
    if (stage.is_plain) {
      const PairSet visible = PairSet::of(stage.columns);
      return {bool(__any_sync(kAllLanes, ~visible.bits)), false, visible};
    }
    const Note& note = in_shared<Header>(stage.at).notes[group];
    const Patch<kOwnsKeys> patch = {note.row, note.head, Share::own_token(note.own_tile),
                                    note.other_tile};
    return patch.pairs(problem, problem.bounds ? &note.bounds : nullptr, stage.columns);
  }

  // Turns products into logits plus shift(n, i), with the stage's tile of the bias.
  template <typename Shift>
  __device__ __forceinline__ void to_logits(TileScores& x, const Stage& stage, Shift shift) const {
    const uint32_t own = stage.at + bias_;
    const auto add = [&](auto bias) {
      Score<T>(problem.scale).to_logits(x, [&](int n, int i) {
        return add_in_base_2(shift(n, i), bias(n, i));
      });
    };
    if (!problem.has_float32_bias) {
      Operand<T, kTileTokens> bias;
#pragma unroll
      for (int k = 0; k < bias.kDepths; ++k) {
        if (kOwnsKeys) {
          load_matrices_transposed(bias.at[k], own + 16 * k * kPanelPitch);
        } else {
          load_matrices(bias.at[k], own ^ 32 * k);
        }
      }
      add([&](int n, int i) {
        return one_of(widen_pair<T>(bias.at[n / 2][n % 2 * 2 + i / 2]), i);
      });
    } else if constexpr (kOwnsKeys) {
      add([&](int n, int i) {
        return (&in_shared<float>(own))[(8 * n + i % 2) * kPitch + i / 2 * 8];
      });
    } else {
      uint2 two;
      add([&](int n, int i) {
        if (i % 2 == 0) two = load_shared_pair(own + 32 * (i / 2 * kPitch + n));
        return __uint_as_float(i % 2 ? two.y : two.x);
      });
    }
  }

  // Turns logits less their log-sum-exp into weights. Then waits for the second product, and turns
  // it into the gradient of the logits. Hidden weights stay as they come.
  template <typename MinusDelta>
  __device__ __forceinline__ void backpropagate(TileScores& weights, TileScores& gradient,
                                                const Pairs& pairs, MinusDelta minus_delta) const {
    weights.for_each([](float& x, int, int) { x = fast_exp2(x); });
    wait_for_products<0>();
    pin(gradient);
    pairs.drop(gradient, problem.dropout.kept_factor);
    gradient.for_each(
        [&](float& x, int n, int i) { x = weights.at[n][i] * (x + minus_delta(n, i)); });
    pairs.hide(gradient, 0);
  }

 private:
  static constexpr int kPitch = kWideBiasPitch<kOwnsKeys>;

  // Where this lane starts to read in a tile of the bias, whose lines are those of queries.
  __device__ __forceinline__ uint32_t own_bias() const {
    const int lane = lane_index(), warp = warp_index() % 4;
    if (problem.has_float32_bias) {
      const int own = Share::own_token(0), other = lane % 4 * 2;
      return 4 * (kOwnsKeys ? other * kPitch + own : own * kPitch + other);
    }
    const int line = kOwnsKeys ? lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
    const int unit = kOwnsKeys ? 2 * warp + lane / 8 % 2 : lane / 16;
    return line * kPanelPitch + 16 * (unit ^ lane % 8);
  }

  uint32_t pair_, bias_;
};

}  // namespace jax_na::attention::biased::sm90
