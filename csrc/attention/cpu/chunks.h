// The columns that a patch visits, in pieces that stay in the L1 cache.
#pragma once

#include "attention/cpu/lanes.h"

namespace jax_na::attention::cpu {
namespace {

constexpr int kChunk = 64;  // columns

struct Chunk {
  int count;
  bool is_additional;  // its tokens are additional keys, which have no diagonal or slot
  int64_t token[kChunk];
  int64_t diagonal[kChunk];  // in a SpreadRpb
  int32_t slot[kChunk];      // from the origin, for the patch's first row
  uint32_t seen_by[kChunk];  // a bit for each lane
};

class Chunks {
 public:
  Chunk* begin() { return chunks_.data(); }
  Chunk* end() { return begin() + used_; }
  void clear() { used_ = 0; }

  // Appends an empty chunk, and returns it.
  Chunk* open(bool is_additional = false) {
    if (used_ == chunks_.size()) chunks_.emplace_back();
    Chunk* chunk = &chunks_[used_++];
    chunk->count = 0, chunk->is_additional = is_additional;
    return chunk;
  }

  // Turns columns into tokens of the pool, or -1 where no page holds them.
  void look_up(const Pages& pages) {
    for (Chunk& chunk : *this) {
      for (int n = 0; n < chunk.count; ++n) {
        const uint32_t column = chunk.token[n];
        const int64_t page = pages.table[column / pages.size];
        const bool exists = page >= 0 && page < pages.count;
        chunk.token[n] = exists ? page * pages.size + column % pages.size : -1;
      }
    }
  }

  void add(const Additional& keys, int64_t item, uint32_t seen_by) {
    Chunk* chunk = nullptr;
    for (int64_t token = item * keys.count, end = token + keys.count; token < end; ++token) {
      if (keys.codes && !keys.codes[token]) continue;
      if (!chunk || chunk->count == kChunk) chunk = open(true);
      chunk->token[chunk->count] = token;
      chunk->seen_by[chunk->count++] = seen_by;
    }
  }

 private:
  std::vector<Chunk> chunks_;
  size_t used_ = 0;
};

}  // namespace
}  // namespace jax_na::attention::cpu
