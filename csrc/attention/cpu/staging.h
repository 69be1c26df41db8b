// Moves vectors between the caller's arrays and a thread's float32 buffers.
#pragma once

#include "attention/cpu/geometry.h"

namespace jax_na::attention::cpu {
namespace {

using Bfloat16 = uint16_t;
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3fn

// kCount elements, at any address that one of them may have.
template <typename T, int kCount>
struct Packed {
  typedef T Value __attribute__((vector_size(sizeof(T) * kCount)));
  typedef Value Stored __attribute__((aligned(sizeof(T)), may_alias));
};

template <int kCount>
using Wide = typename Packed<float, kCount>::Value;
using Four = Wide<4>;

template <int kCount>
Wide<kCount> read(const float* from) {
  return *reinterpret_cast<const typename Packed<float, kCount>::Stored*>(from);
}

template <int kCount>
Wide<kCount> read(const Bfloat16* from) {
  typename Packed<uint32_t, kCount>::Value bits;
  for (int i = 0; i < kCount; ++i) bits[i] = from[i];
  return (Wide<kCount>)(bits << 16);
}

// For a type with so many bits of exponent and of fraction. Its sizes from `kSpecial` on are not
// finite.
template <int kExponent, int kFraction, uint32_t kSpecial, int kCount, typename T>
Wide<kCount> widen(const T* from) {
  using Words = typename Packed<uint32_t, kCount>::Value;
  constexpr uint32_t kSign = 1 << (kExponent + kFraction), kBias = (1 << (kExponent - 1)) - 1;
  Words bits;
  for (int i = 0; i < kCount; ++i) bits[i] = static_cast<uint32_t>(from[i]);
  const Words size = bits & (kSign - 1), moved = size << (23 - kFraction);
  // XLA's threads flush subnormal numbers, so those are made from the least normal exponent.
  const Wide<kCount> small =
      (Wide<kCount>)(moved + ((128 - kBias) << 23)) - 1.f / (1 << (kBias - 1));
  const Words finite = size >> kFraction == 0 ? (Words)small : moved + ((127 - kBias) << 23);
  return (Wide<kCount>)((size >= kSpecial ? moved | 0x7f800000 : finite) |
                        (bits & kSign) << (31 - kExponent - kFraction));
}

template <int kCount>
Wide<kCount> read(const Float16* from) {
  return widen<5, 10, 0x7c00, kCount>(from);
}

template <int kCount>
Wide<kCount> read(const Float8* from) {
  return widen<4, 3, 0x7f, kCount>(from);
}

template <int kCount>
void write(float* to, Wide<kCount> x) {
  *reinterpret_cast<typename Packed<float, kCount>::Stored*>(to) = x;
}

// Rounds to nearest, ties to even.
template <int kCount>
void write(Bfloat16* to, Wide<kCount> x) {
  using Words = typename Packed<uint32_t, kCount>::Value;
  using Halves = Packed<Bfloat16, kCount>;
  const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  *reinterpret_cast<typename Halves::Stored*>(to) =
      __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, typename Halves::Value);
}

template <int... kPicks>
Four pick(Four a, Four b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, Packed<int, 4>::Value{kPicks...});
#endif
}

inline void transpose(Four (&x)[4]) {
  const Four a = pick<0, 4, 1, 5>(x[0], x[2]), b = pick<0, 4, 1, 5>(x[1], x[3]);
  const Four c = pick<2, 6, 3, 7>(x[0], x[2]), d = pick<2, 6, 3, 7>(x[1], x[3]);
  x[0] = pick<0, 4, 1, 5>(a, b), x[1] = pick<2, 6, 3, 7>(a, b);
  x[2] = pick<0, 4, 1, 5>(c, d), x[3] = pick<2, 6, 3, 7>(c, d);
}

template <typename T>
T* vector_at(const Vectors& array, int64_t token, int head) {
  return static_cast<T*>(array.data) + token * array.pitch + head * array.head_step;
}

// Asks for some heads of one token to be brought into the L2 cache.
template <typename T>
void prefetch(const Vectors& array, int64_t token, int head, int heads) {
  const T* first = vector_at<T>(array, token, head);
  for (int i = 0; i < heads * array.dim; i += 64 / sizeof(T)) __builtin_prefetch(first + i, 0, 2);
}

// A vector for each row of a patch, as one Lanes for each channel.
template <typename T>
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
    const int dim = dim_;
    Lanes* channels = channels_.data();
    for (int lane = 0; lane < kLanes; lane += 4) {
      const auto [a, b, c, d] = four_rows(from, head, patch, lane, zeros_);
      int i = 0;
      for (; i + 4 <= dim; i += 4) {
        Four x[4] = {read<4>(a + i), read<4>(b + i), read<4>(c + i), read<4>(d + i)};
        transpose(x);
        for (int j = 0; j < 4; ++j) write<4>(channels[i + j].at + lane, x[j]);
      }
      for (; i < dim; ++i) {
        const Four x = {read<1>(a + i)[0], read<1>(b + i)[0], read<1>(c + i)[0], read<1>(d + i)[0]};
        write<4>(channels[i].at + lane, x);
      }
    }
  }

  void put(const Vectors& to, int head, const Patch& patch, float factor = 1) {
    const int dim = dim_;
    const Lanes* channels = channels_.data();
    for (int lane = 0; lane < kLanes; lane += 4) {
      const std::array<T*, 4> rows = four_rows(to, head, patch, lane, discarded_);
      int i = 0;
      for (; i + 4 <= dim; i += 4) {
        Four x[4];
        for (int j = 0; j < 4; ++j) x[j] = read<4>(channels[i + j].at + lane) * factor;
        transpose(x);
        for (int j = 0; j < 4; ++j) write<4>(rows[j] + i, x[j]);
      }
      for (; i < dim; ++i) {
        for (int j = 0; j < 4; ++j)
          write<1>(rows[j] + i, read<1>(channels[i].at + lane + j) * factor);
      }
    }
  }

 private:
  // Rows past the grid get the spare vector.
  template <typename Rows>
  static std::array<T*, 4> four_rows(const Vectors& array, int head, const Rows& patch, int lane,
                                     std::vector<T>& spare) {
    std::array<T*, 4> rows;
    for (T*& row : rows) {
      row = patch.has_row(lane) ? vector_at<T>(array, patch.row_token(lane), head) : spare.data();
      ++lane;
    }
    return rows;
  }

  const int dim_;
  std::vector<Lanes> channels_;
  std::vector<T> zeros_, discarded_;
};

// A vector for each column of a chunk. Copying them side by side also keeps tokens that lie a
// power of two apart from evicting each other.
class ColumnVectors {
 public:
  explicit ColumnVectors(int dim) : dim_(dim), values_(int64_t{kChunk} * dim), zeros_(dim) {}

  void fetch(const Vectors& from, int head, const Chunk& chunk) {
    count_ = chunk.count;
    switch (from.type) {
      case Stored::kFloat32:
        return copy<float>(from, head, chunk);
      case Stored::kBfloat16:
        return copy<Bfloat16>(from, head, chunk);
      case Stored::kFloat16:
        return copy<Float16>(from, head, chunk);
      case Stored::kFloat8:
        return copy<Float8>(from, head, chunk);
    }
  }

  // scores[n] = each row's dot product with column n.
  void dot(Lanes* scores, const Lanes* rows) const {
    multiply<false>(scores, count_, rows, dim_, {values_.data(), dim_, 1});
  }

  // rows += each row's weighted sum of the columns.
  void add_weighted(Lanes* rows, const Lanes* weights) const {
    multiply<true>(rows, dim_, weights, count_, {values_.data(), 1, dim_});
  }

  // Adds the terms of each NaN and infinity to the rows that see its column, and then zeroes it.
  // `seen_by` has a bit for each lane.
  void move_non_finite(Lanes* rows, const Lanes* weights, const uint32_t* seen_by) {
    for (int n = 0; n < count_; ++n) {
      for (int i = 0; i < dim_; ++i) {
        float& x = values_[int64_t{n} * dim_ + i];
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
  template <typename T>
  void copy(const Vectors& from, int head, const Chunk& chunk) {
    const T* columns[kChunk];
    for (int n = 0; n < count_; ++n) {
      columns[n] = chunk.token[n] < 0 ? reinterpret_cast<const T*>(zeros_.data())
                                      : vector_at<T>(from, chunk.token[n], head);
    }
    copy_channels<2 * kLanes>(columns, 0);
  }

  // kBlock channels of all columns at a time, so that their cache misses overlap.
  template <int kBlock, typename T>
  void copy_channels(const T* const* columns, int channel) {
    constexpr int kStep = std::min(kBlock, kWidth);
    const int dim = dim_, count = count_;
    for (; channel + kBlock <= dim; channel += kBlock) {
      float* to = values_.data() + channel;
      for (int n = 0; n < count; ++n, to += dim) {
        const T* from = columns[n] + channel;
        for (int i = 0; i < kBlock; i += kStep) write<kStep>(to + i, read<kStep>(from + i));
      }
    }
    if constexpr (kBlock > 1) copy_channels<kBlock == 4 ? 1 : kBlock / 2>(columns, channel);
  }

  const int dim_;
  int count_ = 0;
  std::vector<float> values_, zeros_;
};

}  // namespace
}  // namespace jax_na::attention::cpu
