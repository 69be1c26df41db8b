// Moves vectors between the caller's arrays and a thread's float32 buffers.
#pragma once

#include "attention/cpu/elements.h"
#include "attention/cpu/prefetch.h"

namespace jax_na::attention::cpu {
namespace {

// One step of a transpose. Two rows that lie kStep apart swap every other block of kStep entries,
// and this returns the first or the second.
template <int kStep, bool kSecond, int... kIndices, int kCount = sizeof...(kIndices)>
Wide<kCount> swapped(Wide<kCount> a, Wide<kCount> b, std::integer_sequence<int, kIndices...>) {
  constexpr auto pick = [](int i) {
    return (i & kStep ? kCount + i - kStep : i) + kSecond * kStep;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(kIndices)...);
#else
  return __builtin_shuffle(a, b, typename Packed<int, kCount>::Value{pick(kIndices)...});
#endif
}

template <int kCount, int kStep = kCount / 2>
[[gnu::always_inline]] inline void transpose(Wide<kCount> (&x)[kCount]) {
  if constexpr (kStep > 0) {
    constexpr auto kIndices = std::make_integer_sequence<int, kCount>{};
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      if (i & kStep) continue;
      const Wide<kCount> a = x[i], b = x[i + kStep];
      x[i] = swapped<kStep, false>(a, b, kIndices);
      x[i + kStep] = swapped<kStep, true>(a, b, kIndices);
    }
    transpose<kCount, kStep / 2>(x);
  }
}

template <typename T>
T* vector_at(const Vectors& array, int64_t token, int head) {
  return static_cast<T*>(array.data) + token * array.pitch + head * array.head_step;
}

// A vector for each row of a patch, as one Lanes for each channel.
class RowVectors {
 public:
  explicit RowVectors(int dim) : dim_(dim), channels_(dim), zeros_(dim), discarded_(dim) {}

  Lanes* data() { return channels_.data(); }
  void clear() { std::fill(channels_.begin(), channels_.end(), Lanes{}); }

  void scale(const Lanes& factor) {
    for (Lanes& channel : channels_) {
      for (int part = 0; part < kParts; ++part)
        store(channel, part, load(channel, part) * load(factor, part));
    }
  }

  // Adds `factor` times the other's rows.
  void add(const RowVectors& other, const Lanes& factor) {
    for (int i = 0; i < dim_ * kParts; ++i) {
      const int part = i % kParts;
      Lanes& own = channels_[i / kParts];
      store(own, part,
            load(own, part) + load(other.channels_[i / kParts], part) * load(factor, part));
    }
  }

  bool is_finite() const {
    Bits differences = {};  // x - x is NaN unless x is finite
    for (const Lanes& channel : channels_) {
      for (int part = 0; part < kParts; ++part)
        differences |= (Bits)(load(channel, part) - load(channel, part));
    }
    uint32_t any = 0;
    for (int lane = 0; lane < kWidth; ++lane) any |= differences[lane];
    return any == 0;
  }

  // Adds each row's dot product with the other's to `sums`.
  void add_dots(Lanes& sums, const RowVectors& other) const {
    for (int part = 0; part < kParts; ++part) {
      Floats sum = load(sums, part);
      for (int i = 0; i < dim_; ++i)
        sum += load(channels_[i], part) * load(other.channels_[i], part);
      store(sums, part, sum);
    }
  }

  // `patch` says which lanes have a row, and its token.
  template <typename Rows>
  void fetch(const Vectors& from, int head, const Rows& patch) {
    with_element(from.type,
                 [&](auto x) { read_rows(rows_of<decltype(x)>(from, head, patch, zeros_)); });
  }

  void put(const Vectors& to, int head, const Patch& patch, float factor = 1) {
    with_element(to.type, [&](auto x) {
      write_rows(rows_of<decltype(x)>(to, head, patch, discarded_), factor);
    });
  }

 private:
  template <typename T>
  void read_rows(const std::array<T*, kLanes> rows) {
    Lanes* channels = channels_.data();
    for_each_square([&](auto size, int lane, int channel) {
      constexpr int kSize = size;
      Wide<kSize> x[kSize];
#pragma GCC unroll 16
      for (int i = 0; i < kSize; ++i) x[i] = read<kSize>(rows[lane + i] + channel);
      transpose<kSize>(x);
#pragma GCC unroll 16
      for (int i = 0; i < kSize; ++i) write<kSize>(channels[channel + i].at + lane, x[i]);
    });
  }

  template <typename T>
  void write_rows(const std::array<T*, kLanes> rows, float factor) const {
    const Lanes* channels = channels_.data();
    for_each_square([&](auto size, int lane, int channel) {
      constexpr int kSize = size;
      Wide<kSize> x[kSize];
#pragma GCC unroll 16
      for (int i = 0; i < kSize; ++i) x[i] = read<kSize>(channels[channel + i].at + lane) * factor;
      transpose<kSize>(x);
#pragma GCC unroll 16
      for (int i = 0; i < kSize; ++i) write<kSize>(rows[lane + i] + channel, x[i]);
    });
  }

  // Covers the lanes and the channels with squares, as large as a register holds.
  template <int kSize = kWidth, typename Action>
  void for_each_square(Action act, int channel = 0) const {
    for (const int dim = dim_; channel + kSize <= dim; channel += kSize) {
      for (int lane = 0; lane < kLanes; lane += kSize)
        act(std::integral_constant<int, kSize>{}, lane, channel);
    }
    if constexpr (kSize > 1) for_each_square<kSize == 4 ? 1 : 4>(act, channel);
  }

  // Rows past the grid get the spare vector.
  template <typename T, typename Rows>
  static std::array<T*, kLanes> rows_of(const Vectors& array, int head, const Rows& patch,
                                        std::vector<float>& spare) {
    std::array<T*, kLanes> rows;
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = patch.has_row(lane) ? vector_at<T>(array, patch.row_token(lane), head)
                                       : reinterpret_cast<T*>(spare.data());
    }
    return rows;
  }

  const int dim_;
  std::vector<Lanes> channels_;
  std::vector<float> zeros_, discarded_;
};

// A float32 vector for each column of a chunk, in the caller's array or else in a copy.
class ColumnVectors {
 public:
  ColumnVectors(int dim, Prefetcher& prefetcher)
      : dim_(dim), copies_(int64_t{kChunk} * dim / kLanes), zeros_(dim), prefetcher_(prefetcher) {}

  void fetch(const Vectors& from, int head, const Chunk& chunk, bool must_copy) {
    count_ = chunk.count;
    // Tokens that lie a large power of two apart would evict each other from the L1 cache.
    if (from.type == Stored::kFloat32 && !must_copy && from.pitch % 1024)
      return locate(columns_, from, head, chunk);
    if (from.type == Stored::kFloat8) return copy<Float8>(from, head, chunk);
    with_element(from.type, [&](auto x) { copy<decltype(x)>(from, head, chunk); });
  }

  // scores[n] = each row's dot product with column n.
  void dot(Lanes* scores, const Lanes* rows) const {
    constexpr int kTogether = std::min(kSumRegisters / kParts, 8);  // each needs a pointer
    multiply<false, kTogether>(scores, 0, count_, rows, dim_, [this](int first) {
      prefetcher_.ask_for_some();
      return [columns = columns_ + first](int64_t channel) {
        return [=](int n) { return columns[n][channel]; };
      };
    });
  }

  // rows += each row's weighted sum of the columns.
  void add_weighted(Lanes* rows, const Lanes* weights) const {
    multiply<true, kSumRegisters / kParts>(rows, 0, dim_, weights, count_, [this](int first) {
      prefetcher_.ask_for_some();
      return [this, first](int64_t n) {
        const float* channels = columns_[n] + first;
        asm("" : "+r"(channels));  // or else GCC keeps each channel's offset in a register
        return [=](int channel) { return channels[channel]; };
      };
    });
  }

  // Adds the terms of each NaN and infinity to the rows that see its column, and then zeroes it.
  // `seen_by` has a bit for each lane. The columns must be copies.
  void move_non_finite(Lanes* rows, const Lanes* weights, const uint32_t* seen_by) {
    for (int n = 0; n < count_; ++n) {
      for (int i = 0; i < dim_; ++i) {
        float& x = copy_of(n)[i];
        if (std::isfinite(x)) continue;
        Lanes& sum = rows[i];
        for (int part = 0; part < kParts; ++part)
          store(sum, part,
                load(sum, part) + where(seen_by[n], part, load(weights[n], part) * x, 0));
        x = 0;
      }
    }
  }

 private:
  float* copy_of(int64_t n) { return reinterpret_cast<float*>(copies_.data()) + n * dim_; }

  template <typename T>
  void locate(const T** columns, const Vectors& from, int head, const Chunk& chunk) const {
    const T *first = vector_at<T>(from, 0, head),
            *zeros = reinterpret_cast<const T*>(zeros_.data());
    const int64_t pitch = from.pitch, count = count_;
    for (int64_t n = 0; n < count; ++n)
      columns[n] = chunk.token[n] < 0 ? zeros : first + chunk.token[n] * pitch;
  }

  template <typename T>
  void copy(const Vectors& from, int head, const Chunk& chunk) {
    const T* columns[kChunk];
    locate(columns, from, head, chunk);
    copy_channels<2 * kLanes>(columns, 0);
    for (int n = 0; n < count_; ++n) columns_[n] = copy_of(n);
  }

  // kBlock channels of all columns at a time, so that their cache misses overlap.
  template <int kBlock, typename T>
  void copy_channels(const T* const* columns, int channel) {
    constexpr int kStep = std::min(kBlock, kWidth);
    const int dim = dim_, count = count_;
    for (; channel + kBlock <= dim; channel += kBlock) {
      float* to = copy_of(0) + channel;
      for (int n = 0; n < count; ++n, to += dim) {
        const T* from = columns[n] + channel;
        for (int i = 0; i < kBlock; i += kStep) write<kStep>(to + i, read<kStep>(from + i));
      }
    }
    if constexpr (kBlock > 1) copy_channels<kBlock == 4 ? 1 : kBlock / 2>(columns, channel);
  }

  const int dim_;
  int count_ = 0;
  const float* columns_[kChunk];
  std::vector<Lanes> copies_;  // whose type only aligns them
  std::vector<float> zeros_;
  Prefetcher& prefetcher_;
};

}  // namespace
}  // namespace jax_na::attention::cpu
