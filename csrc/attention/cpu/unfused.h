// The unfused operations between a query, a key and the slots of the query's window.
#pragma once

namespace jax_na::attention {

// Each writes one array from the other two: the slots, the query or the key, in this order.
enum class Unfused { kProducts, kSumForQueries, kSumForKeys };

}  // namespace jax_na::attention
