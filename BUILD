# Builds the same native module as CMakeLists.txt: `bazel build //:native`. See docs/developing.md.
#
# On PATH: nvcc, and a `python` that has jaxlib and nanobind. Bazel does not track either, so run
# `bazel clean` after changing them.

KERNELS = glob(["csrc/**/*.cu"])

# These are compiled a second time, for Hopper's tensor copies.
RING_KERNELS = glob(
    ["csrc/attention/patch/*.cu"],
    exclude = [
        "**/stencils.cu",
        "**/unfused.cu",
    ],
)

HEADERS = glob([
    "csrc/**/*.h",
    "csrc/**/*.cuh",
    "xla_ffi/*.h",
])

HOST_SOURCES = glob([
    "csrc/**/*.cc",
    "xla_ffi/*.cc",
])

NVCC = "nvcc -std=c++17 -O3 -DNDEBUG -Icsrc -Xcompiler -fPIC,-fvisibility=hidden -Xfatbin=-compress-all "

HOST_NVCC = """
  folder() { python -c "import $$1; print($$1.__path__[0])"; }
  jaxlib=$$(folder jaxlib) nanobind=$$(folder nanobind)
  version=$$(python -c 'import jaxlib.version as v; print(v.__version__)')
  python_headers=$$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
""" + NVCC + """-I"$$python_headers" -I"$$nanobind/include" -I"$$nanobind/ext/robin_map/include" """

HOPPER = "-gencode=arch=compute_90a,code=sm_90a"

# .bazelrc defines `targets`.
EVERY_CARD = "$$(printf -- '-gencode=arch=compute_80,code=%s ' $(targets))"

[genrule(
    name = source + "_object",
    srcs = [source] + HEADERS,
    outs = [source + ".o"],
    cmd = NVCC + (HOPPER if "/box/" in source or "/sm90/" in source else EVERY_CARD) +
          " -DJAX_NA_TENSOR_COPIES=false -c $(location %s) -o $@" % source,
) for source in KERNELS]

[genrule(
    name = source + "_ring_object",
    srcs = [source] + HEADERS,
    outs = [source + ".ring.o"],
    cmd = NVCC + "-gencode=arch=compute_90,code=sm_90" +
          " -DJAX_NA_TENSOR_COPIES=true -c $(location %s) -o $@" % source,
) for source in RING_KERNELS]

[genrule(
    name = source + "_object",
    srcs = [source] + HEADERS,
    outs = [source + ".o"],
    cmd = HOST_NVCC + """-Xcompiler -ffp-contract=fast -DJAX_NA_WITH_SM90 \
        '-DJAX_NA_CUDA_TARGETS="$(targets)"' "-DJAX_NA_JAXLIB_VERSION=\\"$$version\\"" \
        -isystem "$$jaxlib/include" -c $(location %s) -o $@""" % source,
) for source in HOST_SOURCES]

OBJECTS = [source + ".o" for source in KERNELS + HOST_SOURCES] + [
    source + ".ring.o"
    for source in RING_KERNELS
]

# PyPI's nvcc keeps its libraries in lib/, and looks for them in lib64/.
genrule(
    name = "native",
    srcs = OBJECTS,
    outs = ["_native.so"],
    cmd = HOST_NVCC + """-shared -Xcompiler -fno-strict-aliasing \
        -L"$$(dirname "$$(command -v nvcc)")/../lib" "$$nanobind/src/nb_combined.cpp" $(SRCS) -o $@""",
)
