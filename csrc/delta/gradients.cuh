// The gradients of query, key and gates, from the scans' history.
#pragma once

#include "delta/chunk_pass.cuh"

namespace jax_na::delta {

// A gate's gradient sums the terms whose decay spans its token. A term that spans none is never
// added, rather than added and taken away again, so a strong decay leaves no noise.
struct GateSums {
  float ending[2][kChunk];              // terms whose decay ends with this token, by side
  float starting[kTokenTiles][kChunk];  // those of them that start after this one, by tile of rows
  float to_end[2][kChunk];              // from after this token to the chunk's end
  float whole[kWarps];                  // from the chunk's start to its end
};

template <typename T, int kDim, typename Products>
class GradientPass : public ChunkPass<T, kDim, RowSums, Products> {
  using Base = ChunkPass<T, kDim, RowSums, Products>;
  using Base::problem_, Base::gradients_, Base::chunk_, Base::queries_, Base::keys_, Base::head_,
      Base::row_, Base::side_, Base::d_query_, Base::d_key_, Base::kOwn, Base::channels,
      Base::column;

 public:
  struct Shared : SharedChunk<kDim> {
    GateSums sums;
  };

  __device__ __forceinline__ GradientPass(const Problem& problem, const Gradients& gradients,
                                          const Chunk& chunk, Shared& shared)
      : Base(problem, gradients, chunk, shared), shared_(shared) {}

  __device__ __forceinline__ void start_head(int) const {}

  __device__ __forceinline__ void finish_head(const TokenFactors& f, int head) {
    RowSums ending;
    // In the other order ptxas puts off the state's sums past the pairs, and spills their terms.
    share_pair_terms(f, ending);
    add_state_terms(f, ending);
    ending.store(shared_.sums.ending[side_], row_);
    head_.d_beta.store(shared_.d_beta[side_], row_);
    this->keep_norms(f);
    if (problem_.initial && gradients_.d_final) use_unrounded_states(f, head);
    __syncthreads();
    if (warp_index() == 0) write_gate_gradients(head);
    add_pair_terms();
  }

 private:
  __device__ __forceinline__ void add_state_terms(const TokenFactors& f, RowSums& ending) {
    const Scores of_read = by_row(f.query_from_start, row_),
                 of_written = by_row(f.key_to_end, row_);
    const Scores unweighted = -1 * by_row(f.key_from_start, row_);
    const Scores of_recalled = by_row(f.beta, row_) * unweighted;
    RowSums read, recalled, written, to_end;
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      const Scores key = widen(keys_.tile(row_, channels(k)));
      d_query_[k] = d_query_[k] + of_read * head_.read[k];
      d_key_[k] = d_key_[k] + of_recalled * head_.recalled[k] + of_written * head_.written[k];
      read.add(head_.read[k] * widen(queries_.tile(row_, channels(k))));
      recalled.add(head_.recalled[k] * key);
      written.add(head_.written[k] * key);
    }
    ending.add(of_read, read);
    ending.add(of_recalled, recalled);
    head_.d_beta.add(unweighted, recalled);
    to_end.add(of_written, written);
    to_end.store(shared_.sums.to_end[side_], row_);
    share_whole(f, head_.states.at[0] + head_.states.at[1]);
  }

  // Takes this lane's share of the dot product of the entering state and the leaving gradient.
  __device__ __forceinline__ void share_whole(const TokenFactors& f, float states) const {
    states = sum_through_lane(states);
    if (lane_index() == 31)
      shared_.sums.whole[warp_index()] = fast_exp2(f.log_decay[kChunk - 1]) * states;
  }

  // In a sequence of one chunk, that product can outweigh every other term of the gates' gradient,
  // and the caller has given both of its factors in float32.
  __device__ __forceinline__ void use_unrounded_states(const TokenFactors& f, int head) const {
    const Sequence sequence = find_sequence(problem_, chunk_.number);
    if (sequence.chunks() > 1) return;
    const int size = problem_.key_dim * problem_.value_dim;
    const size_t first = (size_t{sequence.number} * problem_.heads + head) * size;
    float sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += 32 * kWarps)
      sum = fmaf(__ldg(problem_.initial + first + i), __ldg(gradients_.d_final + first + i), sum);
    share_whole(f, sum);
  }

  __device__ __forceinline__ void share_pair_terms(const TokenFactors& f, RowSums& ending) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int i = row_, j = column(n);
      Scores terms = {};
      if (j <= i) {
        const Scores weight = decay_between(f, i, j) * by_column(f.key_norm, j);
        const Scores d_query_key = lower_part(
            problem_.scale * by_row(f.query_norm, i) * weight * head_.d_mixing[n], i, j, 0);
        const Scores unweighted =
            lower_part(-1 * by_row(f.key_norm, i) * weight * head_.minus_d_lower[n], i, j, 1);
        const Scores d_beta = unweighted * dot_products(keys_, i, keys_, j);
        store(shared_.d_query_key[Triangle::index(i, j)], round_to<T>(d_query_key));
        store(shared_.d_key_key[Triangle::index(i, j)],
              round_to<T>(by_row(f.beta, i) * unweighted));
        head_.d_beta.add(d_beta);
        terms = lower_part(d_query_key * dot_products(queries_, i, keys_, j), i, j, 1) +
                by_row(f.beta, i) * d_beta;
        ending.add(terms);
      }
      store_column_sums(terms, shared_.sums.starting[i], j);
    }
  }

  __device__ __forceinline__ void add_pair_terms() {
    const SharedMatrix<T, Triangle> d_query_key(shared_.d_query_key), d_key_key(shared_.d_key_key);
#pragma unroll 1
    for (int j = 0; j <= row_; ++j) {
      const Tile<T> for_query = d_query_key.tile(row_, j), for_key = d_key_key.tile(row_, j);
#pragma unroll
      for (int k = 0; k < kOwn; ++k) {
        const Tile<T> key = keys_.transposed(j, channels(k));
        add_product(d_query_[k], for_query, key);
        add_product(d_key_[k], for_key, key);
      }
    }
#pragma unroll 1
    for (int i = row_; i < kTokenTiles; ++i) {
      const Tile<T> of_query = d_query_key.transposed_left(i, row_),
                    of_key = d_key_key.transposed_left(i, row_);
#pragma unroll
      for (int k = 0; k < kOwn; ++k) {
        add_product(d_key_[k], of_query, queries_.transposed(i, channels(k)));
        add_product(d_key_[k], of_key, keys_.transposed(i, channels(k)));
      }
    }
  }

  // Lanes take two tokens each, in reverse for the sums over later tokens.
  __device__ __forceinline__ void write_gate_gradients(int head) const {
    const GateSums& s = shared_.sums;
    float later[2], earlier[2], all_later = 0, all_earlier = 0;
#pragma unroll
    for (const float part : s.whole) all_later += part;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = lane_index() + 32 * half, mirrored = kChunk - 1 - token;
      float term = s.ending[0][mirrored] + s.ending[1][mirrored];
#pragma unroll
      for (const auto& part : s.starting) term -= part[mirrored];
      const float sum = all_later + sum_through_lane(term);
      later[1 - half] = __shfl_xor_sync(kAllLanes, sum, 31);
      all_later = __shfl_sync(kAllLanes, sum, 31);
      term = token ? s.to_end[0][token - 1] + s.to_end[1][token - 1] : 0;
      earlier[half] = all_earlier + sum_through_lane(term);
      all_earlier = __shfl_sync(kAllLanes, earlier[half], 31);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = lane_index() + 32 * half;
      if (token >= chunk_.tokens) continue;
      const uint32_t at = (chunk_.first + token) * problem_.heads + head;
      gradients_.d_g[at] = later[half] + earlier[half];
      gradients_.d_beta[at] = shared_.d_beta[0][token] + shared_.d_beta[1][token];
    }
  }

  Shared& shared_;
};

}  // namespace jax_na::delta
