// Brings the next patch's vectors into the L2 cache, while this one is computed.
#pragma once

#include "attention/cpu/geometry.h"

namespace jax_na::attention::cpu {
namespace {

// Asking for all lines at once would hold up the loads that follow, so they wait in a queue.
class Prefetcher {
  static constexpr int kLine = 64;  // bytes
  static constexpr int kAtOnce = 8;

 public:
  explicit Prefetcher(const Call& call) {
    const bool by_keys = call.pass == Pass::kKeyGradient;
    const int members = call.query.heads / call.key.heads;
    const int bytes = call.query.type == Stored::kFloat32 ? 4 : 2;
    for (const Vectors* x : {&call.query, &call.out, &call.remainder, &call.d_out, &call.d_query}) {
      if (x->data) arrays_.push_back({x, bytes, by_keys ? members : 1, 1, by_keys});
    }
    for (const Vectors* x : {&call.key, &call.value, &call.d_key, &call.d_value}) {
      if (x->data && !call.pages.table)
        arrays_.push_back({x, bytes, 1, by_keys ? 1 : members, !by_keys});
    }
    size_t most = 0;
    for (const Array& x : arrays_) most += kLanes * (x.bytes_of_head() / kLine + 1);
    lines_.resize(most);
  }

  void aim_at(const Patch& patch) {
    for (int lane = 0; lane < kLanes; ++lane) {
      tokens_[false][lane] = patch.has_row(lane) ? patch.row_token(lane) : -1;
      tokens_[true][lane] = patch.new_column_token(lane);
    }
  }

  // Queues the lines that the next patch needs for this head of its rows.
  void queue(int head) {
    while (next_ < end_) ask_for_some();
    const char** line = lines_.data();
    for (const Array& x : arrays_) {
      const int64_t pitch = int64_t{x.vectors->pitch} * x.bytes, size = x.bytes_of_head();
      const char* first = static_cast<const char*>(x.vectors->data) + head / x.sharers * size;
      for (const int64_t token : tokens_[x.is_of_columns]) {
        for (int64_t at = 0; token >= 0 && at < size; at += kLine)
          *line++ = first + token * pitch + at;
      }
    }
    next_ = 0, end_ = line - lines_.data();
  }

  void ask_for_some() {
    for (const size_t end = std::min(next_ + kAtOnce, end_); next_ < end; ++next_)
      __builtin_prefetch(lines_[next_], 0, 2);
  }

 private:
  struct Array {
    const Vectors* vectors;
    int bytes;           // of an element
    int heads, sharers;  // its heads for each head of the rows, and the reverse
    bool is_of_columns;

    int64_t bytes_of_head() const { return int64_t{vectors->head_step} * heads * bytes; }
  };

  std::vector<Array> arrays_;
  int64_t tokens_[2][kLanes];  // of the rows and of the new columns, or -1
  std::vector<const char*> lines_;
  size_t next_ = 0, end_ = 0;
};

}  // namespace
}  // namespace jax_na::attention::cpu
