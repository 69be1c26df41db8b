cmake_minimum_required(VERSION 3.25)
project(jax_na LANGUAGES NONE)

option(JAX_NA_SANITIZE "Build the C++ with AddressSanitizer and UBSan" OFF)
set(CMAKE_CXX_STANDARD 17)

# Only a missing compiler gives a build without kernels. One that is there and fails stops the build.
find_program(any_compiler NAMES c++ g++ clang++ NO_CMAKE_SYSTEM_PATH NO_CACHE)
if(NOT (any_compiler OR CMAKE_CXX_COMPILER OR DEFINED ENV{CXX}))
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
  xla_ffi/module.cc xla_ffi/cpu.cc xla_ffi/launcher.cc ${cpu_sources})
set(CMAKE_UNITY_BUILD OFF)
# Only the CPU kernels run long enough to be worth the optimizer's time.
target_compile_options(_native PRIVATE -O1)
set_source_files_properties(${cpu_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-ffp-contract=fast;$<$<NOT:$<BOOL:${JAX_NA_SANITIZE}>>:-O3>")
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_folder}/include")
target_compile_definitions(_native PRIVATE JAX_NA_JAXLIB_VERSION="${jaxlib_version}")
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION jax_na)
# NVRTC compiles the CUDA kernels from these headers when a call needs them.
install(DIRECTORY csrc DESTINATION jax_na PATTERN cpu EXCLUDE)

if(JAX_NA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -g)
  target_link_options(_native PRIVATE ${sanitizers})
endif()
