cmake_minimum_required(VERSION 3.25)
project(jax_na LANGUAGES NONE)

set(JAX_NA_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if an nvcc works)")
set(JAX_NA_ARCHITECTURES all CACHE STRING
  "Cards to build for: all, native, or compute capabilities such as 90 or 80,120")
option(JAX_NA_SANITIZE "Build the C++ with AddressSanitizer and UBSan" OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

# Only a missing compiler gives a build without kernels. One that is there and fails stops the build.
find_program(any_compiler NAMES c++ g++ clang++ NO_CMAKE_SYSTEM_PATH NO_CACHE)
if(NOT (any_compiler OR CMAKE_CXX_COMPILER OR DEFINED ENV{CXX} OR JAX_NA_CUDA STREQUAL "ON"))
  message(WARNING "jax_na: building no kernels, because no C++ compiler was found.")
  # pip hides that warning, so the package repeats it when it finds this file.
  file(TOUCH "${CMAKE_CURRENT_BINARY_DIR}/_no_compiler")
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_no_compiler" DESTINATION jax_na)
  return()
endif()
enable_language(CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib.version as v, pathlib; print(v.__version__, pathlib.Path(v.__file__).parent.as_posix(), sep=';', end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 jaxlib_version)
list(GET jaxlib 1 jaxlib_folder)

# Parsing XLA's and Python's headers is most of the time that the handlers and nanobind take, so
# each compiles as one unit. The CPU kernels differ in their instruction sets, and stay apart.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/attention/cpu/*.cc)
nanobind_add_module(_native STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  xla_ffi/module.cc xla_ffi/cpu.cc ${cpu_sources})
set(CMAKE_UNITY_BUILD OFF)
# Only the CPU kernels run long enough to be worth the optimizer's time.
target_compile_options(_native PRIVATE -O1)
set_source_files_properties(${cpu_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-ffp-contract=fast;$<$<NOT:$<BOOL:${JAX_NA_SANITIZE}>>:-O3>")
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_folder}/include")
target_compile_definitions(_native PRIVATE JAX_NA_JAXLIB_VERSION="${jaxlib_version}")
install(TARGETS _native LIBRARY DESTINATION jax_na)

if(JAX_NA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -g)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

if(NOT JAX_NA_CUDA STREQUAL "OFF")
  include(cmake/find_nvcc.cmake)
  if(why_no_cuda AND NOT JAX_NA_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "JAX_NA_CUDA is ON, but ${why_no_cuda}\n${nvcc_output}")
  elseif(why_no_cuda)
    message(WARNING "jax_na: building only the CPU kernels, because ${why_no_cuda}\n${nvcc_output}")
  endif()
else()
  set(why_no_cuda "JAX_NA_CUDA was OFF.")
endif()
if(why_no_cuda)
  # pip hides this output, so the module repeats the reason to anyone who has a GPU.
  target_compile_definitions(_native PRIVATE JAX_NA_WHY_NO_CUDA="${why_no_cuda}")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
# This level is for the host's code alone, which only picks a kernel and launches it.
set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG")

include(cmake/architectures.cmake)

function(add_kernels name gencodes)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_options(${name} PRIVATE ${gencodes} -Xfatbin=-compress-all)
  set_target_properties(${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# The slowest files come first, so that none is left to compile alone at the end.
file(GLOB patch_sources CONFIGURE_DEPENDS csrc/attention/patch/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS csrc/attention/box/*.cu csrc/attention/biased/sm90/*.cu
  csrc/delta/sm90/*.cu)
file(GLOB biased_sources CONFIGURE_DEPENDS csrc/attention/biased/sm80/*.cu csrc/attention/biased/*.cu)
file(GLOB delta_sources CONFIGURE_DEPENDS csrc/delta/sm80/*.cu csrc/delta/*.cu)
list(REVERSE patch_sources)

# All but the Hopper and ring kernels use nothing newer than sm80, so one pass of the compiler's front
# end serves every card.
list(TRANSFORM targets PREPEND -gencode=arch=compute_80,code= OUTPUT_VARIABLE every_card)
add_kernels(patch_kernels "${every_card}" ${patch_sources})
target_compile_definitions(patch_kernels PRIVATE JAX_NA_TENSOR_COPIES=false)
if(sm_90 IN_LIST targets)
  # The patch passes a second time, with tensor copies.
  list(FILTER patch_sources EXCLUDE REGEX "(stencils|unfused)[.]cu$")
  add_kernels(ring_kernels -gencode=arch=compute_90,code=sm_90 ${patch_sources})
  target_compile_definitions(ring_kernels PRIVATE JAX_NA_TENSOR_COPIES=true)
  target_link_libraries(ring_kernels PRIVATE patch_kernels)
  # Spelled out, because -arch=sm_90a also makes plain sm90 PTX, which rejects wgmma.
  add_kernels(hopper_kernels -gencode=arch=compute_90a,code=sm_90a ${hopper_sources})
  target_link_libraries(hopper_kernels PRIVATE biased_kernels delta_kernels)
  target_sources(_native PRIVATE xla_ffi/box.cc)
  target_compile_definitions(_native PRIVATE JAX_NA_WITH_SM90)
endif()
add_kernels(biased_kernels "${every_card}" ${biased_sources})
add_kernels(delta_kernels "${every_card}" ${delta_sources})
target_sources(_native PRIVATE
  xla_ffi/patch.cc xla_ffi/biased.cc xla_ffi/delta.cc xla_ffi/delta_filters.cc)

list(JOIN targets " " listed)
target_include_directories(_native SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_native PRIVATE JAX_NA_CUDA_TARGETS="${listed}")
