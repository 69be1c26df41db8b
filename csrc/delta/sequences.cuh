// Where sequences and their chunks lie.
#pragma once

namespace jax_na::delta {

struct Chunk {
  uint32_t first;  // token, over all batch items
  int tokens;      // at most 0 in an unused chunk
  size_t number;   // in the workspaces
};

struct Sequence {
  uint32_t number, first;  // over all batch items
  int tokens;
  size_t first_chunk;

  // Whatever the offsets hold, its tokens and chunks stay inside the item's.
  __device__ __forceinline__ Sequence(const Packing& packing, int item, int n) {
    int begin = 0, end = packing.length;
    if (packing.offsets) {
      const int* own = packing.offsets + item * (packing.sequences + size_t{1}) + n;
      begin = min(max(own[0], 0), end);
      end = min(max(own[1], begin), end);
    }
    first = item * packing.length + begin;
    tokens = end - begin;
    first_chunk = static_cast<size_t>(item) * packing.chunks + begin / kChunk + n;
    number = item * packing.sequences + n;
  }

  __device__ __forceinline__ int chunks() const { return (tokens + kChunk - 1) / kChunk; }

  __device__ __forceinline__ Chunk chunk(int n) const {
    return {first + n * kChunk, n < 0 ? 0 : min(tokens - n * kChunk, kChunk), first_chunk + n};
  }
};

// Returns the last sequence that starts at or before this chunk.
__device__ __forceinline__ Sequence find_sequence(const Packing& packing, uint32_t number) {
  const int item = number / packing.chunks;
  int low = 0;
  for (int high = packing.sequences - 1; low < high;) {
    const int middle = high - (high - low) / 2;
    if (Sequence(packing, item, middle).first_chunk <= number) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return {packing, item, low};
}

__device__ __forceinline__ Chunk find_chunk(const Packing& packing, uint32_t number) {
  const Sequence sequence = find_sequence(packing, number);
  return sequence.chunk(static_cast<int>(number - sequence.first_chunk));
}

// Numbers the chunks in an order that ends with each item's first ones, so that a scan finds their
// terms in L2.
__device__ __forceinline__ Chunk find_chunk_from_last(const Packing& packing, uint32_t place) {
  return find_chunk(packing,
                    (place % packing.batch + 1) * packing.chunks - 1 - place / packing.batch);
}

}  // namespace jax_na::delta
