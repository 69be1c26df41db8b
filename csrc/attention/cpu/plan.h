// What the CPU kernels are given. jax_na/_attention/backends/cpu/launcher.py writes the plan.
//
// Rows are queries and columns are keys, except in the key pass, where they swap.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "attention/cpu/score_inputs.h"
#include "attention/cpu/unfused.h"
#include "attention/ranges.h"
#include "attention/row_summary.h"

namespace jax_na::attention::cpu {

constexpr int kAxes = 3;
constexpr int kLanes = 16;  // rows of a patch

struct AxisPlan {
  int32_t rows, columns;  // lengths
  int32_t dilation;
  int32_t log_patch;
  int32_t first_window;  // of this axis, in Call::windows
  int32_t rpb_size;
  int32_t rpb_origin;  // the entry of the first query and the first key
  int32_t slot_step;   // change of the slot from one key to the next
  int32_t block;       // tokens, with lists of blocks
};

enum class Instructions : int32_t { kPortable, kAvx2, kAvx512 };

struct Plan {
  AxisPlan axis[kAxes];
  int32_t batch;              // of each copy
  int32_t heads;              // of rows, in one job
  int32_t jobs;               // for each copy and each such set of heads
  Instructions instructions;  // the widest to use, if the processor has them
  int32_t windows_of_item;    // zero if all batch items have the same
};

// A row's first column and end, in its dilation group. Columns outside the group wrap around.
struct Window {
  int32_t start, end;
};

// Only pages may be float8.
enum class Stored { kFloat32, kBfloat16, kFloat16, kFloat8 };

// A [tokens, heads, dim] array.
struct Vectors {
  void* data;
  Stored type;
  int heads, dim;
  int pitch, head_step;  // elements from one token to the next, and from one head
};

// The keys that every query sees after those of its window.
struct Additional {
  Vectors key, value;
  const uint32_t* codes;  // like ScoreInputs::key_codes
  int count;              // of each batch item
};

// With a table, columns count through its pages. One that is not in the pool holds zeros.
struct Pages {
  const int32_t* table;  // or null
  int size, count;       // the tokens of a page, and the pages of the pool
};

// An array that broadcasts to [batch, heads, queries, keys]. An axis of size 1 has the step 0.
template <typename Entry>
struct PairArray {
  Entry* data;  // or null
  int64_t run;  // batch items in a row that share its entries
  int64_t item_step, head_step, query_step, key_step;
};

// Which blocks of keys each block of queries sees. Blocks are numbered row by row.
struct Blocks {
  PairArray<const uint8_t> listed;
  // Where the call's tokens start on a grid of which it has a shard.
  int32_t first_row[kAxes], first_column[kAxes];
};

// Each query's own keys. They replace the windows.
struct Lists {
  const int32_t* neighbors;  // [batch or 1, queries, length], or null
  bool is_shared;
  int queries, keys, length;
};

enum class Pass { kForward, kQueryGradient, kKeyGradient };

// What the key pass needs of each query. delta = out . d_out - d_lse.
struct QueryStatistics {
  float lse, lse_remainder, delta;
};

// The batch consists of `copies` equal parts, each with an rpb and a scale of its own.
struct Call {
  Pass pass;
  std::optional<Unfused> unfused;  // runs in place of the pass, on the same rows
  Plan plan;
  const Window* windows;  // axis after axis
  Ranges ranges;          // if there are any, they replace the last axis's windows
  Lists lists;
  Blocks blocks;
  Pages pages;
  Additional additional;
  int copies;
  Vectors query, key, value, out, d_out, d_query, d_key, d_value;
  Vectors remainder;            // what rounding takes from `out`; its data may be null
  const float* rpb;             // [copies, heads, rpb size], or null
  ScoreInputs score;            // whose slots are bool or float32
  float* d_slots;               // or null
  float* lse;                   // [tokens, heads]; may be null in the forward pass
  float* lse_remainder;         // what rounding takes from it, or null
  const float* d_lse;           // or null for zeros
  QueryStatistics* statistics;  // [tokens, heads]
  RowSummary* summaries;        // [tokens, heads] if the call has a part of the keys, or else null
  float* d_rpb;                 // or null
  float* partial_d_rpb;         // workspace [copies, heads, plan.jobs, rpb size]

  PairArray<const float> bias;
  PairArray<const uint8_t> mask, keep;  // the second says which pairs dropout keeps
  PairArray<float> d_bias;              // which starts as zeros; the key pass adds to it

  int row_heads() const { return pass == Pass::kKeyGradient ? key.heads : query.heads; }
  int64_t job_count() const { return int64_t{copies} * (row_heads() / plan.heads) * plan.jobs; }
  // What a row's or a column's position along an axis adds to the number of its block.
  int64_t block_term(int a, int position, bool of_row) const {
    if (!blocks.listed.data) return 0;
    int64_t term = (int64_t{position} + (of_row ? blocks.first_row : blocks.first_column)[a]) /
                   plan.axis[a].block;
    while (++a < kAxes)
      term *= ((of_row ? plan.axis[a].rows : plan.axis[a].columns) - 1) / plan.axis[a].block + 1;
    return term;
  }
  int64_t rpb_size() const {
    return int64_t{plan.axis[0].rpb_size} * plan.axis[1].rpb_size * plan.axis[2].rpb_size;
  }
};

// Does jobs until `next` has passed the last. No result depends on which thread does a job.
using Worker = void(const Call&, std::atomic<int64_t>& next);

Instructions widest_instructions();
Worker* worker_for(Instructions);

// Runs after the last job of the query pass.
void add_up_rpb_gradient(const Call&);

}  // namespace jax_na::attention::cpu
