# Each target sets up .venv itself, with JAX for CUDA if this machine has an NVIDIA driver.

PYTHON ?= python3
BIN := .venv/bin

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | grep -oE '^[0-9]+' | head -n 1)
ifneq ($(DRIVER),)
  GPU_EXTRA := ,cuda$(shell test $(DRIVER) -ge 580 && echo 13 || echo 12)
  # Workers wait for the compiler and the oracle far longer than for the card, so many can share it.
  WORKERS ?= 14
endif
GPU_EXTRA ?= ,nvrtc13
WORKERS ?= 8

# `make dist` compiles against glibc 2.28. With `TOOLCHAIN=` it takes this machine's compiler and glibc.
TOOLCHAIN ?= .build/toolchain
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(MACHINE:x86_%=%)
OLD_CXX := "$(abspath $(TOOLCHAIN))/bin/$(MACHINE)-conda-linux-gnu-g++"
DIST ?= dist

EXTRAS := test,docs$(GPU_EXTRA)
NATIVE_SOURCES := $(shell find csrc xla_ffi -type f)
MODULE_SOURCES := $(filter %.cc %.h,$(NATIVE_SOURCES))

.PHONY: demo test kernels sanitize dist pure-wheel macos-wheel docs bench bench-cpu lint format clean

demo: .venv/installed
	$(BIN)/python examples/denoise.py $(ARGS)

test: .venv/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses $(WORKERS) $(ARGS)

# Compiles every kind of CUDA kernel for five generations of cards. Needs no GPU.
kernels: .venv/installed
	JAX_PLATFORMS=cpu $(BIN)/python -m tests.kernel_matrix $(ARGS)

# The CPU kernels' tests, on a second build with AddressSanitizer and UBSan. Needs GCC on Linux.
sanitize: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .build/sanitized . \
	  --config-settings cmake.define.JAX_NA_SANITIZE=ON
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 JAX_PLATFORMS=cpu OPENBLAS_NUM_THREADS=1 \
	  $(BIN)/python -m pytest -p tests.sanitized \
	  -n auto --maxprocesses 8 --capture sys -m cpu tests/neighborhood tests/test_isolation.py \
	  tests/dense/test_cpu.py tests/indexed tests/paged/test_attention.py tests/functions/test_cases.py \
	  -k "test_cpu or test_case or test_faults or test_masks or test_isolation or pieces \
	    or gathered or against_the_oracle or bounds" $(ARGS)

# The sdist, and from it a manylinux wheel that brings its own C++ runtime.
dist: pure-wheel | $(TOOLCHAIN)
	rm -rf .build/wheels
	$(if $(TOOLCHAIN),CXX=$(OLD_CXX)) \
	  LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL,-Bsymbolic" \
	  $(BIN)/python -m build --outdir .build/wheels $(ARGS)
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir $(DIST) .build/wheels/*.whl
	cp .build/wheels/*.tar.gz $(DIST)
	$(BIN)/twine check --strict $(DIST)/*

pure-wheel: .venv/packagers
	JAX_NA_PURE=1 $(BIN)/python -m build --wheel --outdir $(DIST) --no-isolation --skip-dependency-check

macos-wheel: .venv/packagers
	MACOSX_DEPLOYMENT_TARGET=11.0 $(BIN)/python -m build --wheel --outdir $(DIST)

.build/toolchain:
	@command -v micromamba >/dev/null || { echo "make dist fetches its compiler with micromamba." \
	  "Install that, or pass TOOLCHAIN= to use this machine's compiler."; exit 1; }
	micromamba create --quiet --yes --prefix "$(abspath $@)" -c conda-forge \
	  gxx_impl_$(CONDA_PLATFORM)=12 sysroot_$(CONDA_PLATFORM)=2.28
	rm $@/lib/gcc/*/*/specs  # or the wheel would look for libraries in this folder

docs: .venv/installed
	$(BIN)/mkdocs build --strict

bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)
	$(BIN)/python -m bench.pages

bench-cpu: .venv/installed
	$(BIN)/python -m bench cpu cpu_calls compiling $(ARGS)
	$(BIN)/python -m bench.pages

lint: .venv/installed .venv/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf .venv

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	  || { echo "jax_na needs Python 3.11 or newer; try make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

# From this folder the source tree hides an installed copy. So the install is editable, or, given
# WHEEL=path, that wheel's native module is put into the tree.
.venv/installed: pyproject.toml CMakeLists.txt $(MODULE_SOURCES) | $(BIN)/python
ifdef WHEEL
	$(BIN)/python -m pip install --quiet '$(WHEEL)[$(EXTRAS)]' $(PIP_ARGS)
	cp .venv/lib/python*/site-packages/jax_na/_native*.so jax_na/
else
	@echo "Installing jax_na into .venv."
	rm -f jax_na/_native*.so
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]' $(PIP_ARGS)
endif
	touch $@

.venv/packagers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet build scikit-build-core twine \
	  'auditwheel; sys_platform == "linux"' 'patchelf; sys_platform == "linux"'
	touch $@

.venv/linters: requirements-lint.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement requirements-lint.txt
	touch $@
