// A band whose geometry is known only at run time: each row sees one range of the columns of its
// batch item. jax_na/_attention/native/ranges.py works these out.
#pragma once

#include <cstdint>

namespace jax_na::attention {

// An empty range starts past the last column and ends at 0, so it widens no hull of ranges.
struct RowRange {
  int32_t start, end;
  int32_t segment;
  int32_t is_mixed;  // the range may hold columns of other segments, which the row does not see
};

}  // namespace jax_na::attention
