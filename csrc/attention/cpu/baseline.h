// Everything that the kernels' headers include. The files for wider instructions read this first,
// so that no inline function which the linker may share gets compiled for those instructions.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "attention/cpu/plan.h"
