# Builds the same native module as CMakeLists.txt: `bazel build //:native`. See docs/install.md.
#
# On PATH: nvcc, and a `python` that has jaxlib and nanobind. Bazel does not track either, so run
# `bazel clean` after changing them.

KERNELS = glob(["csrc/**/*.cu"])

HEADERS = glob([
    "csrc/**/*.h",
    "csrc/**/*.cuh",
    "xla_ffi/*.h",
])

HOST_SOURCES = glob([
    "csrc/**/*.cc",
    "xla_ffi/*.cc",
])

NVCC = "nvcc -std=c++17 -O3 -DNDEBUG -Icsrc -Xcompiler -fPIC,-fvisibility=hidden "

HOPPER = "-gencode=arch=compute_90a,code=sm_90a"

EVERY_CARD = HOPPER + " -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80"

[genrule(
    name = source + "_object",
    srcs = [source] + HEADERS,
    outs = [source + ".o"],
    cmd = NVCC + (HOPPER if "/box/" in source else EVERY_CARD) + " -c $(location %s) -o $@" % source,
) for source in KERNELS]

LINKED = HOST_SOURCES + [source + ".o" for source in KERNELS]

genrule(
    name = "native",
    srcs = LINKED + HEADERS,
    outs = ["_native.so"],
    cmd = """
      folder() { python -c "import $$1; print($$1.__path__[0])"; }
      jaxlib=$$(folder jaxlib) nanobind=$$(folder nanobind)
      version=$$(python -c 'import jaxlib.version as v; print(v.__version__)')
      python_headers=$$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
      """ + NVCC + """-shared -Xcompiler -fno-strict-aliasing,-ffp-contract=fast -DJAX_NA_WITH_CUDA \
        "-DJAX_NA_JAXLIB_VERSION=\\"$$version\\"" -I"$$python_headers" -isystem "$$jaxlib/include" \
        -I"$$nanobind/include" -I"$$nanobind/ext/robin_map/include" \
        "$$nanobind/src/nb_combined.cpp" -o $@ """ +
          " ".join(["$(location %s)" % name for name in LINKED]),
)
