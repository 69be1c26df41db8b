# Builds the same native module as CMakeLists.txt: `bazel build //:native`. See docs/developing.md.
#
# On PATH: c++, and a `python` that has jaxlib and nanobind. Bazel does not track either, so run
# `bazel clean` after changing them.

HEADERS = glob([
    "csrc/**/*.h",
    "xla_ffi/*.h",
])

SOURCES = glob([
    "csrc/**/*.cc",
    "xla_ffi/*.cc",
])

CXX = """
  folder() { python -c "import $$1; print($$1.__path__[0])"; }
  jaxlib=$$(folder jaxlib) nanobind=$$(folder nanobind)
  version=$$(python -c 'import jaxlib.version as v; print(v.__version__)')
  python_headers=$$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
  c++ -std=c++17 -O3 -DNDEBUG -fPIC -fvisibility=hidden -Icsrc -I"$$python_headers" \
    -I"$$nanobind/include" -I"$$nanobind/ext/robin_map/include" """

[genrule(
    name = source + "_object",
    srcs = [source] + HEADERS,
    outs = [source + ".o"],
    cmd = CXX + """-ffp-contract=fast "-DJAX_NA_JAXLIB_VERSION=\\"$$version\\"" \
        -isystem "$$jaxlib/include" -c $(location %s) -o $@""" % source,
) for source in SOURCES]

genrule(
    name = "native",
    srcs = [source + ".o" for source in SOURCES],
    outs = ["_native.so"],
    cmd = CXX + """-shared -fno-strict-aliasing "$$nanobind/src/nb_combined.cpp" $(SRCS) -ldl -o $@""",
)
