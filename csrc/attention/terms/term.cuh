// What the flash kernels ask of a term of the score. A call's terms are a list of such types.
#pragma once

#include "attention/flash/walk.cuh"
#include "attention/score.cuh"

namespace jax_na::attention::flash {

// Some of a lane's pairs in a box. Entry [n][i] has bit place(n) + i % 2 in the word of its row.
struct PairSet {
  static constexpr uint32_t kAll = 0x01010101u * ((1 << kColumns / 16) - 1);

  uint32_t bits[2] = {kAll, kAll};

  __device__ __forceinline__ static constexpr int place(int n) { return 8 * (n % 4) + 2 * (n / 4); }

  // Picks this lane's bits from words(w), which has a bit for each of columns 32 w to 32 w + 31.
  template <typename Words>
  __device__ __forceinline__ static uint32_t own_bits(Words words) {
    uint32_t own = 0;
#pragma unroll
    for (int w = 0; w < kColumns / 32; ++w)
      own += (words(w) >> lane_index() % 4 * 2 & 0x03030303) << 2 * w;
    return own;
  }

  __device__ __forceinline__ bool has(int n, int i) const {
    return bits[i / 2] & 1u << place(n) + i % 2;
  }

  __device__ __forceinline__ void remove(int n, int i, bool removes) {
    if (removes) bits[i / 2] &= ~(1u << place(n) + i % 2);
  }

  // The same set, for a fragment that starts at this column.
  __device__ __forceinline__ PairSet from(int column) const {
    return {{bits[0] >> place(column / 8), bits[1] >> place(column / 8)}};
  }

  // Replaces the entries outside the set. Adding to them would leave a NaN as it is.
  template <int kCount>
  __device__ __forceinline__ void fill_others(Accumulator<kCount>& x, float fill) const {
    // In the order of the bits, one instruction turns a byte of them into predicates.
#pragma unroll
    for (int bit = 0; bit < 64; ++bit) {
      const int n = bit / 8 % 4 + bit % 8 / 2 * 4, i = bit / 32 * 2 + bit % 2;
      if (n < kCount / 8 && !has(n, i)) x.at[n][i] = fill;
    }
  }

  template <typename T, int kCount>
  __device__ __forceinline__ void zero_others(Operand<T, kCount>& x) const {
#pragma unroll
    for (int i = 0; i < 4 * x.kDepths; ++i) {
      uint32_t& word = x.at[i / 4][i % 4];
      if constexpr (sizeof(T) == 4) {
        word = has(i / 4, i % 2 * 2 + i % 4 / 2) ? word : 0;
      } else {
        const int n = i / 2, bit = place(n) % 8;
        word &= spread_signs(bits[i % 2] << 7 - bit, bits[i % 2] << 6 - bit, n % 4);
      }
    }
  }
};

// A strip's pairs in the box of a stage.
struct Block : Strip {
  const Box& box;
  uint32_t cuts;  // its group's four bits of Box::coverage
};

// What a function has made of a fragment of logits. A pass drops the parts that it does not use.
struct Modified {
  Accumulator<kWidth> before, slopes;
  Accumulator<kWidth> changes;  // the tangent that comes from the function's arrays
};

template <int kValue>
struct Count {};

// A term overrides the members that it needs. Each strip has an object of its own.
struct Term {
  static constexpr bool kAddsBias = false, kDrops = false;
  static constexpr bool kHasTiles = false;  // its Staged is large, and arrives like the vectors
  static constexpr bool kCollects = false;  // it takes the logits' gradients in the key pass

  static constexpr bool kModifies = false;      // it replaces the logits, after all biases
  static constexpr bool kIsSlowToHide = false;  // too slow to come between two products
  static constexpr bool kSums = false;          // its consumers take the logits' gradients

  // What it keeps in shared memory for each stage, and for a whole tile.
  struct Staged {};
  struct Kept {};

  // For a producer: starts to fill a stage. A Filler is as in the pipelines.
  template <typename Own, typename Filler>
  __device__ __forceinline__ static void stage(Own&, const Call&, const Tile&, const Box&,
                                               const Filler&) {}

  // Reads what it needs about its rows.
  __device__ __forceinline__ void open(const Strip&) {}

  // Takes pairs out of the visible ones. It is called only if the block has cuts.
  template <typename Own>
  __device__ __forceinline__ void hide(const Own&, const Block&, PairSet&) const {}

  // Takes pairs out of those that dropout keeps.
  template <typename Own>
  __device__ __forceinline__ void drop(const Own&, const Block&, PairSet&) const {}

  // Returns a function of (n, i): what it adds to the logits of the kWidth columns from `first` on,
  // or with a `source` of 1 the tangent of that.
  template <typename Own>
  __device__ __forceinline__ NoBias bias(const Own&, const Block&, int first, int source) const {
    return {};
  }

  // Replaces the logits of the kWidth columns from `first` on.
  template <typename Own>
  __device__ __forceinline__ void modify(const Own&, const Block&, int first, Accumulator<kWidth>&,
                                         Modified&) const {}

  // Takes the gradients of the final logits, in the first attempt, and ends that with close().
  template <typename Own>
  __device__ __forceinline__ void accumulate(const Own&, const Block&, int first, const Modified&,
                                             Accumulator<kWidth>&) {}

  __device__ __forceinline__ void close(const Strip&) {}

  // The key pass gives it the logits' gradients in every attempt, and the last attempt's stay.
  __device__ __forceinline__ void store(const Block&, int first, const Accumulator<kWidth>&) const {
  }

  // A consumer leaves the gradients of those logits, and once the stage is over, warp `warp` of
  // `warps` sums its share of them.
  template <typename Own, typename Gradient>
  __device__ __forceinline__ void deposit(Own&, const Block&, int first, Gradient) const {}

  template <typename Own>
  __device__ __forceinline__ static void collect(const Own&, const Call&, int warp, int warps) {}
};

template <typename Each>
struct Held {
  Each term;
};

template <typename Each>
struct StagedBy {
  typename Each::Staged staged;
};

template <typename Each>
struct KeptBy {
  typename Each::Kept kept;
};

// Returns a term's `Kept`. flash/stage.cuh finds room for it.
template <typename Each>
__device__ __forceinline__ typename Each::Kept& kept();

template <typename... Each>
struct TermList : Held<Each>... {
  static constexpr bool kAddsBias = (Each::kAddsBias || ...), kDrops = (Each::kDrops || ...);
  static constexpr bool kHasTiles = (Each::kHasTiles || ...), kCollects = (Each::kCollects || ...);

  static constexpr bool kModifies = (Each::kModifies || ...), kSums = (Each::kSums || ...);
  static constexpr bool kIsSlowToHide = (Each::kIsSlowToHide || ...);

  struct Staged : StagedBy<Each>... {};
  struct Kept : KeptBy<Each>... {};

  // Calls act(term, its part of `staged`) for each term.
  template <typename Action>
  __device__ __forceinline__ void for_each(Staged& staged, Action act) {
    (act(Held<Each>::term, static_cast<StagedBy<Each>&>(staged).staged), ...);
  }

  __device__ __forceinline__ void open(const Strip& strip) { (Held<Each>::term.open(strip), ...); }
  __device__ __forceinline__ void close(const Strip& strip) {
    (Held<Each>::term.close(strip), ...);
  }

  // The sum of the terms' biases.
  __device__ __forceinline__ auto bias(Staged& staged, const Block& block, int first,
                                       int source) const {
    return [](auto... each) {
      return [=](int n, int i) { return (-0.f + ... + each(n, i)); };
    }(Held<Each>::term.bias(static_cast<StagedBy<Each>&>(staged).staged, block, first, source)...);
  }
};

// Calls act(i) for this thread's share of the numbers below kCount.
template <int kCount, typename Filler, typename Action>
__device__ __forceinline__ void for_each_own(const Filler& filler, Action act) {
#pragma unroll 1
  for (int first = 0; first < kCount; first += Filler::kThreads) {
    if (kCount % Filler::kThreads == 0 || first + filler.thread() < kCount)
      act(first + filler.thread());
  }
}

// Takes a word for each column, and returns a function that gives entry [n][i] its column's word.
template <typename Word>
__device__ __forceinline__ auto of_entries(const Word* words) {
  struct alignas(8) Two {
    Word left, right;
  };
  return [own = reinterpret_cast<const Two*>(words) + lane_index() % 4](int n, int i) {
    const Two two = own[4 * n];
    return i % 2 ? two.right : two.left;
  };
}

// A word for each column of each item of a stage.
template <typename Word>
struct alignas(8) ColumnWords {
  Word of[kItems][kColumns];

  // A token's word is array[token * step], or 1 if the array is null. Other columns get zero.
  template <typename Filler>
  __device__ __forceinline__ void fill(const Call& call, const Tile& tile, const Box& box,
                                       const Filler& filler, const Word* array, int step = 1) {
    for_each_own<kItems * kColumns>(filler, [&](int i) {
      const int item = item_of<kColumns>(i), column = within_item<kColumns>(i);
      const int token = box.token(call, tile, item, column);
      if (kAdditional && !array) return void(of[item][column] = token >= 0);
      copy_async(shared_address(&of[item][column]),
                 reinterpret_cast<const float*>(array + max(token, 0) * step), token >= 0);
    });
  }
};

}  // namespace jax_na::attention::flash
