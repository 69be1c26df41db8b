# Turns JAX_NA_ARCHITECTURES into `targets`, a list of nvcc's names such as sm_90.

if(JAX_NA_ARCHITECTURES STREQUAL "all")
  # sm_86 also serves sm_89. The PTX is for cards that are newer than all of these.
  set(targets sm_80 sm_86 sm_90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND targets sm_100 sm_120)
  endif()
  list(APPEND targets compute_80)
  return()
endif()

set(capabilities "${JAX_NA_ARCHITECTURES}")
if(capabilities STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities RESULT_VARIABLE failure OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(failure OR capabilities STREQUAL "")
    message(FATAL_ERROR "JAX_NA_ARCHITECTURES is native, but nvidia-smi finds no GPU. "
      "Give the card's compute capability instead, such as 90.")
  endif()
endif()

string(REPLACE "." "" capabilities "${capabilities}")
string(REGEX REPLACE "[,\n ]+" ";" targets "${capabilities}")
list(REMOVE_DUPLICATES targets)
foreach(number IN LISTS targets)
  if(NOT number MATCHES "^[0-9]+$")
    message(FATAL_ERROR "JAX_NA_ARCHITECTURES is '${JAX_NA_ARCHITECTURES}'. Use all, native, or "
      "compute capabilities such as 90 or 80,120.")
  elseif(number LESS 80 AND NOT JAX_NA_ARCHITECTURES STREQUAL "native")
    message(FATAL_ERROR "JAX_NA_ARCHITECTURES has ${number}, and the kernels need 80 or more.")
  endif()
endforeach()
# A card that is too old still gets a module, which then says why it cannot serve it.
list(TRANSFORM targets REPLACE "^[0-7].$" 80)
list(REMOVE_DUPLICATES targets)
if(NOT targets)
  message(FATAL_ERROR "JAX_NA_ARCHITECTURES is empty. Use all, native, or a compute capability.")
endif()
list(TRANSFORM targets PREPEND sm_)
