// What a warpgroup of consumers does in every pass: it follows its notes through the stages.
#pragma once

#include "attention/biased/sm90/rings.cuh"

namespace jax_na::attention::biased::sm90 {

using TileScores = Accumulator<kTileTokens>;

// Of two neighbouring columns, that of entry [n][i].
__device__ __forceinline__ float one_of(float2 two, int i) { return i % 2 ? two.y : two.x; }

template <typename T>
struct NarrowBias : Operand<T, kTileTokens> {
  __device__ __forceinline__ float operator()(int n, int i) const {
    return one_of(widen_pair<T>(this->at[n / 2][n % 2 * 2 + i / 2]), i);
  }
};

// A stage that has arrived, with the start of this warpgroup's note.
struct Stage {
  uint32_t at, flags;
  uint64_t columns;
};

template <typename T, int kDim, bool kOwnsKeys, bool kRunsOn = false>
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
  // calls wait() once. With kRunsOn its last products run on into the next stage.
  template <typename Action>
  __device__ __forceinline__ void for_each_stage(Action act) {
    Stage stage;
    do {
      rings.stages.wait_until_full();
      const uint32_t at = rings.stage();
      const uint4 start = reinterpret_cast<const uint4&>(note(at));
      stage = {at, uint32_t(uniform(start.x)), start.z | uint64_t{start.w} << 32};
      if (stage.flags & Note::kHasWork) {
        act(stage);
        if (!kRunsOn) wait_for_products<0>();
      } else if (kRunsOn) {
        wait<0>();
      }
      if (kRunsOn) {
        earlier_ = rings.stages.vacant();
      } else {
        rings.stages.release();
      }
      rings.stages.advance(rings.schedule.stages);
    } while (!(stage.flags & Note::kIsLast));
    if (kRunsOn) wait<0>();
    earlier_ = {};
  }

  // Until at most kPending groups of products are unfinished, none of them the stage's before.
  template <int kPending>
  __device__ __forceinline__ void wait() const {
    wait_for_products<kPending>();
    if (!kRunsOn) return;
    if (earlier_.at) earlier_.arrive_for_warp();
  }

  __device__ __forceinline__ void release_own() {
    rings.own.release();
    rings.own.advance(rings.schedule.own_stages);
  }

  // One of the two tiles of this warpgroup's row.
  __device__ __forceinline__ uint32_t tile(const Stage& stage, int array) const {
    return stage.at + pair_ + array * kTileBytes<kDim>;
  }

  // The first of the stage's other tokens.
  __device__ __forceinline__ int first_other(const Stage& stage) const {
    return note(stage.at).other_tile * kTileTokens;
  }

  __device__ __forceinline__ static void start_products(TileScores& to, uint32_t own,
                                                        uint32_t others) {
    start_dot_products<T, kUsedChannels, kTileTokens, kLeastPitch<kDim>>(to, own, others);
  }

  __device__ __forceinline__ Pairs pairs(const Stage& stage) const {
    Pairs found = {bool(stage.flags & (Note::kHidesColumns | Note::kHidesPairs))};
    // Without a branch at run time, the compiler starts these loads early and spills the sums.
    if ((kBounded || kMasked || kDrops) && stage.flags & (Note::kHidesPairs | Note::kDropsPairs)) {
      const Note& own = note(stage.at);
      const Patch<kOwnsKeys> patch = {own.row, own.head, Share::own_token(own.own_tile),
                                      own.other_tile};
      const Pairs single = patch.pairs(problem, &own.bounds, stage.columns);
      found.visible = single.visible, found.kept = single.kept;
    } else if (found.hides) {
      found.visible = PairSet::of(stage.columns);
    }
    return found;
  }

  // The stage's tile of a 16-bit bias, in the order of an accumulator.
  __device__ __forceinline__ NarrowBias<T> narrow_bias(const Stage& stage) const {
    NarrowBias<T> bias;
#pragma unroll
    for (int k = 0; k < bias.kDepths; ++k) {
      if (kOwnsKeys) {
        load_matrices_transposed(bias.at[k], stage.at + bias_ + 16 * k * kPanelPitch);
      } else {
        load_matrices(bias.at[k], (stage.at + bias_) ^ 32 * k);
      }
    }
    return bias;
  }

  // The same for float32, as a function of (n, i) that is called for each entry in turn.
  __device__ __forceinline__ auto wide_bias(const Stage& stage) const {
    return [own = stage.at + bias_, two = uint2{}](int n, int i) mutable {
      if (kOwnsKeys) return (&in_shared<float>(own))[(8 * n + i % 2) * kPitch + i / 2 * 8];
      if (i % 2 == 0) two = load_shared_pair(own + 32 * (i / 2 * kPitch + n));
      return __uint_as_float(i % 2 ? two.y : two.x);
    };
  }

  // Whichever of the two the call has.
  __device__ __forceinline__ auto bias(const Stage& stage) const {
    if constexpr (kWideBias) {
      return wide_bias(stage);
    } else {
      return narrow_bias(stage);
    }
  }

  // Turns products into logits plus shift(n, i).
  template <typename Bias, typename Shift>
  __device__ __forceinline__ void to_logits(TileScores& x, Bias bias, Shift shift) const {
    Score<T>(problem.scale).to_logits(x, [&](int n, int i) {
      return add_in_base_2(shift(n, i), bias(n, i));
    });
  }

  // Turns them into the powers of that.
  template <typename Bias, typename Shift>
  __device__ __forceinline__ void to_weights(TileScores& x, Bias bias, Shift shift) const {
    to_logits(x, bias, shift);
    x.for_each([](float& entry, int, int) { entry = fast_exp2(entry); });
  }

  // For the second product, which becomes the gradient of the weights.
  __device__ __forceinline__ void wait_for_gradient(TileScores& gradient,
                                                    const Pairs& pairs) const {
    wait_for_products<0>();
    pin(gradient);
    pairs.drop(gradient, problem.dropout.kept_factor);
  }

  // The same, and then turns it into that of the logits. Hidden entries may hold anything.
  template <typename MinusDelta>
  __device__ __forceinline__ void backpropagate(const TileScores& weights, TileScores& gradient,
                                                const Pairs& pairs, MinusDelta minus_delta) const {
    wait_for_gradient(gradient, pairs);
    gradient.for_each(
        [&](float& x, int n, int i) { x = weights.at[n][i] * (x + minus_delta(n, i)); });
  }

 private:
  __device__ __forceinline__ const Note& note(uint32_t stage) const {
    return in_shared<Header>(stage).notes[group];
  }

  static constexpr int kPitch = kWideBiasPitch;

  // Where this lane starts to read in a tile of the bias, whose lines are those of queries.
  __device__ __forceinline__ uint32_t own_bias() const {
    const int lane = lane_index(), warp = warp_index() % 4;
    if (kWideBias) {
      const int own = Share::own_token(0), other = lane % 4 * 2;
      return 4 * (kOwnsKeys ? other * kPitch + own : own * kPitch + other);
    }
    const int line = kOwnsKeys ? lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
    const int unit = kOwnsKeys ? 2 * warp + lane / 8 % 2 : lane / 16;
    return line * kPanelPitch + 16 * (unit ^ lane % 8);
  }

  uint32_t pair_, bias_;
  Barrier earlier_ = {};  // that releases the stage before, if there is one
};

}  // namespace jax_na::attention::biased::sm90
