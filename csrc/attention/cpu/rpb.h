// The rpb, laid out so that one vector load gives a column's bias for all 16 rows.
#pragma once

#include "attention/cpu/geometry.h"

namespace jax_na::attention::cpu {
namespace {

class SpreadRpb {
 public:
  explicit SpreadRpb(const Call& call) : call_(call) {}

  Lanes& operator[](int64_t diagonal) { return terms_[diagonal]; }

  void clear() {
    const AxisPlan* axis = call_.plan.axis;
    terms_.assign(
        int64_t{diagonal_count(axis[0])} * diagonal_count(axis[1]) * diagonal_count(axis[2]), {});
  }

  // `head` counts over the copies too.
  void spread(int64_t head) {
    if (head == head_) return;
    head_ = head;
    clear();
    const float* rpb = call_.rpb + head * call_.rpb_size();
    const int64_t last = call_.rpb_size() - 1;
    const bool backwards = call_.pass == Pass::kKeyGradient;
    for_each([&](float& term, int64_t entry) { term = rpb[backwards ? last - entry : entry]; });
  }

  // The transpose of spread().
  void collect(float* rpb) {
    std::fill_n(rpb, call_.rpb_size(), 0.f);
    for_each([&](float term, int64_t entry) { rpb[entry] += term; });
  }

 private:
  template <typename Action>
  void for_each(Action act) {
    const Plan& plan = call_.plan;
    const int64_t line = diagonal_count(plan.axis[2]), plane = line * diagonal_count(plan.axis[1]);
    int64_t offset[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      offset[lane] = lane_coordinate(plan, lane, 0) * plane +
                     lane_coordinate(plan, lane, 1) * line + lane_coordinate(plan, lane, 2);
    }
    int64_t entry = 0;
    for (int z = 0; z < plan.axis[0].rpb_size; ++z) {
      for (int y = 0; y < plan.axis[1].rpb_size; ++y) {
        for (int x = 0; x < plan.axis[2].rpb_size; ++x, ++entry) {
          Lanes* first = &terms_[z * plane + y * line + x];
          for (int lane = 0; lane < kLanes; ++lane) act(first[offset[lane]].at[lane], entry);
        }
      }
    }
  }

  const Call& call_;
  std::vector<Lanes> terms_;
  int64_t head_ = -1;
};

}  // namespace
}  // namespace jax_na::attention::cpu
