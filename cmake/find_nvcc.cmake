# Sets CMAKE_CUDA_COMPILER to an nvcc that works on this machine. If there is none, it sets
# `why_no_cuda` to a sentence and `nvcc_output` to what the compiler said.

# The compiler is the one that the user names, else PyPI's, else the one on PATH.
cmake_path(REPLACE_FILENAME jaxlib_folder "nvidia/cu13" OUTPUT_VARIABLE wheels)
execute_process(COMMAND nvidia-smi --query-gpu=driver_version --format=csv,noheader
  OUTPUT_VARIABLE driver ERROR_QUIET)
string(REGEX MATCH "^[0-9]+" driver "${driver}")
# With ON the build may be for another machine, so only AUTO looks at this one's driver.
set(needs_cuda_12 FALSE)
if(JAX_NA_CUDA STREQUAL "AUTO" AND driver AND driver LESS 580)
  set(needs_cuda_12 TRUE)
endif()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
elseif(EXISTS "${wheels}/bin/nvcc" AND NOT needs_cuda_12)
  set(nvcc "${wheels}/bin/nvcc")
  # The wheels keep their libraries in lib/, and nvcc looks in lib64/.
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${wheels}/lib\"")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE)
endif()

set(old_driver "driver ${driver} runs only CUDA 12 programs, and no nvcc 12 was found. \
Name one in CUDACXX.")
if(NOT nvcc)
  set(why_no_cuda "no nvcc was found. Name one in CUDACXX.")
  if(needs_cuda_12)
    set(why_no_cuda "${old_driver}")
  endif()
  return()
endif()

# enable_language() aborts on a compiler that does not suit the host's compiler or C library.
set(probe "${CMAKE_CURRENT_BINARY_DIR}/probe.cu")
file(WRITE "${probe}" "#include <cuda_bf16.h>\n__global__ void probe() {}\n")
separate_arguments(flags NATIVE_COMMAND "${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
endif()
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND flags -ccbin "${CMAKE_CUDA_HOST_COMPILER}")
endif()
execute_process(COMMAND "${nvcc}" ${flags} -std=c++17 -arch=sm_80 -c "${probe}" -o "${probe}.o"
  RESULT_VARIABLE failure OUTPUT_VARIABLE nvcc_output ERROR_VARIABLE nvcc_output)
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE release ERROR_QUIET)
if(failure)
  set(why_no_cuda "${nvcc} could not compile an empty kernel. glibc 2.42 and newer need nvcc 13.2. \
Name another in CUDACXX.")
elseif(needs_cuda_12 AND NOT release MATCHES "release 12")
  set(why_no_cuda "${old_driver}")
else()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
