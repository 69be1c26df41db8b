// The second backward pass over lists: each key goes through the entries that name it.
//
// XLA has sorted the entries by their keys. A key that most queries list would keep one group of
// lanes busy for long, so with kOfChunks a first launch sums each chunk that has only one key.
#include "attention/lists/rows.cuh"

namespace jax_na::attention::lists {

class KeySums {
 public:
  __device__ __forceinline__ KeySums(const Lists& lists, const Inputs& inputs,
                                     const Gradients& arrays, const Row& row, uint32_t key,
                                     bool has_work)
      : lists_(lists),
        inputs_(inputs),
        arrays_(arrays),
        row_(row),
        key_(KeyFloats::of({inputs.key, key, int(row.head), has_work})),
        value_(ValueFloats::of({inputs.value, key, int(row.head), has_work})),
        code_(kDrops && has_work ? __ldg(inputs.score.key_codes + key) : 0),
        score(inputs.score, quotient(row.item, lists.batch_of_copy), row.head * lists.members.by) {}

  // Adds `count` entries, which order(n) finds. The whole warp calls this.
  template <typename Order>
  __device__ __forceinline__ void add(uint32_t count, Order order) {
    uint32_t ahead[kEntries];
    const auto read_ahead = [&](uint32_t first) {
#pragma unroll
      for (int i = 0; i < kEntries; ++i) ahead[i] = first + i < count ? order(first + i) : ~0u;
    };
    read_ahead(0);
#pragma unroll 1
    for (uint32_t first = 0; __any_sync(kAllLanes, first < count); first += kEntries) {
      const uint32_t entries[] = {ahead[0], ahead[1], ahead[2], ahead[3]};
      read_ahead(first + kEntries);
#pragma unroll 1
      for (uint32_t member = 0; member < lists_.members.by; ++member)
        add_for_head(entries, row_.head * lists_.members.by + member);
    }
  }

  struct alignas(16) Both {
    KeyFloats of_key;
    ValueFloats of_value;
  } sums = {};

 private:
  __device__ __forceinline__ void add_for_head(const uint32_t (&entries)[kEntries], int head) {
    const ScoreInputs& in = inputs_.score;
    KeyPart queries[kEntries];
    ValuePart d_outs[kEntries];
    Statistics statistics[kEntries];
    float bias[kEntries];
    uint32_t slots[kEntries];
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const bool exists = entries[i] != ~0u;
      uint32_t query = entries[i];
      slots[i] = divide(query, lists_.length);
      query += lists_.is_shared * row_.item * lists_.queries;
      const uint32_t number = query * inputs_.heads + head;
      slots[i] += kBiased && exists ? __ldg(in.slot_origins + number) : 0;
      bias[i] = read_bias(in, 0, slots[i], exists);
      const bool is_visible = bias[i] != -INFINITY;
      queries[i] = {inputs_.query, query, head, is_visible};
      d_outs[i] = {arrays_.d_out, query, head, is_visible};
      statistics[i] = is_visible ? arrays_.statistics[number] : Statistics{};
    }
    Entries logits;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) logits.at[0][i] = key_.dot(queries[i]);
    const auto derivative = to_logits(score, logits, bias);
    logits.for_each([&](float logit, int, int i) {
      const float kept = kept_factor(in, statistics[i].seed, code_);
      const float of_weight = value_.dot(d_outs[i]) * kept;
      if (logit == -INFINITY) return;
      const float weight = weight_of(logit, statistics[i].shift) * statistics[i].inverse;
      const float gradient = weight * (of_weight - statistics[i].delta);
      if (kBiased && arrays_.d_slots && row_.leads())
        static_cast<Slot*>(arrays_.d_slots)[slots[i]] = Slot(gradient);
      sums.of_key.add(kCapped ? gradient * derivative.slope(0, i) : gradient, queries[i]);
      sums.of_value.add(weight * kept, d_outs[i]);
    });
  }

  const Lists& lists_;
  const Inputs& inputs_;
  const Gradients& arrays_;
  const Row& row_;
  const KeyFloats key_;
  const ValueFloats value_;
  const uint32_t code_;

 public:
  const ListScore score;
};

// A row's token is a key, or with kOfChunks a chunk.
extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_lists_key_gradient(
    const __grid_constant__ Rows rows, const __grid_constant__ Lists lists,
    const __grid_constant__ Inputs inputs, const __grid_constant__ Gradients arrays,
    const __grid_constant__ Sorted sorted) {
  const Row row(rows);
  const uint32_t list = lists.is_shared ? 0 : row.item, size = sorted.chunk.by;
  const uint32_t first_entry = list * lists.queries * lists.length.by,
                 first_key = list * (lists.keys + 1);
  const auto sums_of = [&](uint32_t chunk) -> KeySums::Both& {
    const uint32_t group = (row.item * sorted.chunks + chunk) * inputs.kv_heads + row.head;
    return static_cast<KeySums::Both*>(
        sorted.sums)[uint64_t{group} * kLanes + lane_index() % kLanes];
  };
  // The entries from `gap` to `gap + skipped` are in whole chunks.
  uint32_t key = row.position, begin, count, gap = ~0u, skipped = 0, first_chunk = 0, end_chunk = 0;
  if constexpr (kOfChunks) {
    begin = first_entry + row.position * size, key = __ldg(sorted.keys + begin) - first_key;
    count = key < lists.keys && __ldg(sorted.keys + begin + size - 1) == first_key + key ? size : 0;
  } else {
    begin = __ldg(sorted.starts + first_key + key),
    count = __ldg(sorted.starts + first_key + key + 1) - begin;
    first_chunk = quotient(begin - first_entry + size - 1, sorted.chunk);
    end_chunk = max(quotient(begin - first_entry + count, sorted.chunk), first_chunk);
    gap = first_entry + first_chunk * size - begin, skipped = (end_chunk - first_chunk) * size;
  }
  key += row.item * lists.keys;
  KeySums own(lists, inputs, arrays, row, key, count > 0);
  own.add(count - skipped,
          [&](uint32_t n) { return __ldg(sorted.entries + begin + n + (n < gap ? 0 : skipped)); });
  if (!row.exists) return;
  if (kOfChunks) {
    if (count) sums_of(row.position) = own.sums;
    return;
  }
  for (uint32_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const KeySums::Both more = sums_of(chunk);
    own.sums.of_key.add(1, more.of_key), own.sums.of_value.add(1, more.of_value);
  }
  own.sums.of_key.scale(own.score.scale());
  own.sums.of_key.store(arrays.d_key, key, row.head);
  own.sums.of_value.store(arrays.d_value, key, row.head);
}

}  // namespace jax_na::attention::lists
