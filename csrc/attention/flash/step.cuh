// The tiles of a step: the new queries of some sequences against their cached keys.
//
// A row is one query of one head, and the heads of a set share a tile, so they read each key once.
// The lengths are known only now, so every warp works out the numbering for itself. It cuts long
// sequences into parts, whose tiles come first. flash/merge.cuh joins their results.
#pragma once

#include "common/divisor.cuh"
#include "common/rows.cuh"

namespace jax_na::attention::flash {

// A sequence has the keys from `first_key` until `keys`. Of these, its query i sees those from
// `start + i` until `end + i`.
struct Sequence {
  int number, first_query, queries;
  int seeing;  // the queries after these see nothing
  int start, end, first_key, keys;

  Sequence() = default;

  // With packed queries, the tokens before the first sequence and after the last make two more.
  __device__ __forceinline__ Sequence(const Step& step, int index) {
    constexpr int kFar = 1 << 29;
    number = index - (step.first_queries != nullptr);
    const bool is_real = number >= 0 && number < step.sequences;
    const auto read = [&](const int32_t* array, int absent) {
      return array && is_real ? max(min(__ldg(array + number), kFar), -kFar) : absent;
    };
    first_query = number * step.queries, queries = is_real ? step.queries : 0;
    if (step.first_queries) {
      const auto bound = [&](int n) {
        return n < 0 ? 0 : n > step.sequences ? step.queries : __ldg(step.first_queries + n);
      };
      first_query = bound(number), queries = bound(number + 1) - first_query;
    }
    const int length = read(step.key_lengths, is_real ? step.keys : 0);
    const int lead = step.table ? length - queries : 0;
    seeing = read(step.query_lengths, queries), keys = min(length, step.keys);
    first_key = read(step.first_keys, 0);
    start = lead - read(step.lefts, step.left), end = lead + read(step.rights, step.right) + 1;
  }

  // The keys that some of these queries see.
  __device__ __forceinline__ int2 hull(int first, int last) const {
    return {max(start + first, first_key),
            first < seeing ? min(end + min(last, seeing - 1), keys) : 0};
  }

  __device__ __forceinline__ int span() const {
    const int2 all = hull(0, queries - 1);
    return max(all.y - all.x, 0);
  }

  __device__ __forceinline__ int tiles(const Step& step) const {
    return (queries * step.members.by + kTileRows - 1) / kTileRows;
  }
};

class alignas(16) StepTile {
 public:
  Sequence sequence;
  int head;             // the first of its set
  int first_row, rows;  // among those of its sequence and set
  int part, parts;      // it has no parts if its number is past the last tile's
  uint32_t number;
  int2 columns;  // the first and the end

  StepTile() = default;

  __device__ __forceinline__ StepTile(const Step& step, uint32_t own) : number(own) {
    head = divide(own, step.sets) * step.members.by;
    const float parts_of_a_key = step.most_parts ? count_parts(step) : 0;
    int rank = step.most_parts ? 0 : 1;
#pragma unroll 1
    while (!find(step, parts_of_a_key, rank, own) && rank < step.last_rank) ++rank;
    if (!parts) return;
    // Later rows see more keys, so they come first.
    part = own % parts, first_row = (sequence.tiles(step) - 1 - own / parts) * kTileRows;
    rows = min(sequence.queries * int(step.members.by) - first_row, kTileRows);
    const int2 hull = sequence.hull(query(step, 0), query(step, rows - 1));
    const int origin = hull.x & -kColumns,
              boxes = max(hull.y - origin + kColumns - 1, 0) / kColumns;
    const auto cut = [&](int n) {
      return origin + (boxes / parts * n + min(boxes % parts, n)) * kColumns;
    };
    columns = {max(cut(part), hull.x), min(cut(part + 1), hull.y)};
  }

  // One thread of the block calls this, to save the tile for the merge kernel.
  __device__ __forceinline__ void leave_for_merge(const Step& step) const {
    static_assert(sizeof(StepTile) <= 64);
    if (number < step.most_parts * step.sets.by)
      static_cast<StepTile*>(step.first_tiles)[number] = *this;
  }

  // Rows past the last borrow its query, and likewise its head.
  __device__ __forceinline__ int query(const Step& step, int row) const {
    return quotient(first_row + min(row, rows - 1), step.members);
  }

  __device__ __forceinline__ int member(const Step& step, int row) const {
    uint32_t index = first_row + min(row, rows - 1);
    return divide(index, step.members);
  }

  __device__ __forceinline__ int2 window(const Step& step, int row) const {
    const int2 own = sequence.hull(query(step, row), query(step, row));
    return {own.x, min(own.y, columns.y)};
  }

  // Returns a row's index over all queries and heads, or -1 for a row past the last.
  __device__ __forceinline__ int vector(const Step& step, int row) const {
    const int heads = step.sets.by * step.members.by;
    const int own = (sequence.first_query + query(step, row)) * heads + head + member(step, row);
    return row < rows ? own : -1;
  }

  // Returns a row's index among the results of the parts.
  __device__ __forceinline__ uint32_t vector_of_part(const Step& step, int of, int row) const {
    return (number + (of - part) * step.sets.by) * step.rows_of_part + row;
  }

  __device__ __forceinline__ bool has(int column) const {
    return column >= columns.x && column < columns.y;
  }

  // Where key `first + i` lies in the cache, for keys of one page. It is negative if no row needs
  // the key, or if its page does not exist.
  __device__ __forceinline__ int stored_token(const Step& step, int first, int i) const {
    const uint32_t page = step.table && first < columns.y ? __ldg(entry(step, first)) : 0;
    const int stored = step.table ? page << step.page_bits | first & (1 << step.page_bits) - 1
                                  : sequence.number * step.keys + first;
    return has(first + i) && page < step.pages ? stored + i : -1;
  }

  // Brings a later key's entry of the table into L1.
  __device__ __forceinline__ void look_ahead(const Step& step, int column) const {
    if (step.table && column < columns.y) touch(entry(step, column));
  }

 private:
  __device__ __forceinline__ const int32_t* entry(const Step& step, int column) const {
    return step.table + (sequence.number * step.most_pages + (column >> step.page_bits));
  }

  __device__ __forceinline__ static int count(const Step& step) {
    return step.sequences + (step.first_queries ? 2 : 0);
  }

  // Returns how many parts to cut for each key, so that a set has no more than `most_parts` in all.
  __device__ __forceinline__ static float count_parts(const Step& step) {
    float work = 0;
    for (int first = 0; first < count(step); first += 32) {
      const Sequence own(step, first + lane_index());
      work += float(own.tiles(step)) * own.span();
    }
    work = sum_over_lanes<32>(work);
    return fminf(__fdividef(step.most_parts + 0.25f, work), step.most_parts_of_a_key);
  }

  // Looks among the sequences of one rank, and takes the tiles that it has passed off `index`.
  // Those that are cut have rank 0, and the others go from long to short.
  __device__ __forceinline__ bool find(const Step& step, float parts_of_a_key, int rank,
                                       uint32_t& index) {
    for (int first = 0; first < count(step); first += 32) {
      const Sequence own(step, first + lane_index());
      const float shares = own.span() * parts_of_a_key;
      const int own_parts = max(int(shares), 1);
      const int own_rank = (own_parts == 1) + (shares < 0.8f) + (shares < 0.5f) + (shares < 0.25f);
      const uint32_t tiles =
          min(own_rank, step.last_rank) == rank ? own.tiles(step) * own_parts : 0;
      if (!__any_sync(kAllLanes, tiles)) continue;
      uint32_t until = tiles;
#pragma unroll
      for (int lanes = 1; lanes < 32; lanes *= 2) {
        const uint32_t before = __shfl_sync(kAllLanes, until, lane_index() - lanes & 31);
        until += lane_index() >= lanes ? before : 0;
      }
      const int lane = __ffs(__ballot_sync(kAllLanes, index < until)) - 1;
      index -= __shfl_sync(kAllLanes, lane < 0 ? until : until - tiles, lane & 31);
      if (lane < 0) continue;
      sequence = Sequence(step, first + lane), parts = __shfl_sync(kAllLanes, own_parts, lane);
      return true;
    }
    parts = 0;
    return false;
  }
};

}  // namespace jax_na::attention::flash
