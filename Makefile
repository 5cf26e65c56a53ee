# Every target does its own set-up. `make demo` and `make test` work on a fresh Debian or Ubuntu.
PYTHON ?= python3
CLANG ?= clang++-19
VENV := .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
# Python compiles a module when it is first imported, and most never are. It must be allowed to
# keep the result, which many containers forbid.
INSTALL := $(PIP) install --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -q --numprocesses 2
export PATH := $(BIN):$(PATH)

CXX_FILES := $(shell find include src bench cli examples fuzz python/bindings tests -name '*.[ch]pp')
PACKAGE_FILES := $(filter-out tests/% bench/% fuzz/% examples/%,$(CXX_FILES)) $(shell find python/tensorkeep -type f -not -name '*.py[ci]') \
	pyproject.toml CMakeLists.txt cli/CMakeLists.txt python/bindings/CMakeLists.txt $(wildcard cmake/*)

.PHONY: install demo test test-cpp test-python test-long test-python-long sanitized test-sanitized \
	test-threads test-fuzz test-vision test-gpu test-aarch64 test-release fuzz wheel lint format \
	bench clean
.DELETE_ON_ERROR:

install: $(VENV)/.installed

demo: install $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: test-cpp test-python

test-long: test-sanitized test-threads test-fuzz test-python-long test-vision

test-cpp: install
	scripts/system-packages.sh libgtest-dev
	cmake --install build/wheel --component library --prefix build/prefix >/dev/null
	cmake -S tests/cpp -B build/tests -G Ninja --log-level=WARNING -DINSTALLED=$(abspath build/prefix)
	cmake --build build/tests
	ctest --test-dir build/tests --parallel 2 --output-on-failure

sanitized: $(VENV)/.clang
	cmake -S tests/cpp -B build/sanitize -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DSANITIZE=address,undefined -DFUZZ=ON
	cmake --build build/sanitize

test-sanitized: sanitized
	ctest --test-dir build/sanitize --parallel 2 --output-on-failure

test-threads: $(VENV)/.clang
	cmake -S tests/cpp -B build/threads -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DSANITIZE=thread
	cmake --build build/threads
	ctest --test-dir build/threads --parallel 2 --output-on-failure

test-fuzz: sanitized build/fuzz/seeds
	fuzz/run.sh -seed=1 -runs=10000

fuzz: sanitized build/fuzz/seeds
	fuzz/run.sh -max_total_time=900

build/fuzz/seeds: fuzz/seeds.py tests/python/zoo.py | install $(VENV)/.test
	$(BIN)/python fuzz/seeds.py $@
	touch $@

wheel: $(VENV)/.base
	$(INSTALL) -r requirements/release.txt
	scripts/build-wheels.sh

test-aarch64: $(VENV)/.base
	scripts/test-aarch64.sh

test-release: test-aarch64 wheel
	scripts/test-release.sh

test-python: install $(VENV)/.test
	scripts/install-s3-server.sh
	$(PYTEST) --dist worksteal -m 'not long' $(PYTEST_ARGS)

# A file stays with one process, since some share a build folder or a job among their tests.
test-python-long: install $(VENV)/.test
	scripts/install-s3-server.sh
	$(PYTEST) --dist loadfile -m long $(PYTEST_ARGS)

test-vision: install
	scripts/test-vision.sh

lint: install $(VENV)/.test
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff check
	ruff format --check
	cp build/wheel/python/bindings/_core.pyi python/tensorkeep/
	mypy
	PYTHONPATH=python lint-imports --no-cache
	scripts/tidy.sh

format: $(VENV)/.test
	clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format --quiet

# With WHEEL=FILE, these two fetch and build nothing. They use the packages of $(PYTHON).
ifdef WHEEL
PACKAGE := build/from-wheel
RUN := PYTHONPATH=$(abspath $(PACKAGE)) $(PYTHON)
$(PACKAGE): $(WHEEL)
	rm -rf $@
	$(PYTHON) -m pip --disable-pip-version-check --quiet install --no-index --no-deps --target $@ $<
else
PACKAGE := install $(VENV)/.test
RUN := $(BIN)/python
endif

test-gpu: $(PACKAGE)
	$(RUN) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")'
	TEST_DEVICE=cuda $(RUN) -m pytest -q tests/python/io/on_device.py tests/python/io/test_cuda.py
ifndef WHEEL
	TEST_DEVICE=cuda $(RUN) -m pytest -q -m 'not long' tests/python/plugins/test_lightning.py \
		tests/python/plugins/test_transformers.py
endif

bench: $(PACKAGE)
ifndef WHEEL
	$(INSTALL) -r requirements/bench.txt
	scripts/install-s3-server.sh
endif
	$(RUN) bench/run.py $(BENCH_ARGS)

clean:
	rm -rf build $(VENV)/.installed

$(VENV)/.base: scripts/system-packages.sh requirements/base.txt
	scripts/system-packages.sh
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	scripts/install-torch.sh $(BIN)/python
	$(INSTALL) -r requirements/base.txt
	touch $@

# libFuzzer comes with Clang alone.
$(VENV)/.clang: $(VENV)/.base
	scripts/system-packages.sh libgtest-dev $(if $(filter clang++-19,$(CLANG)),clang-19 libclang-rt-19-dev)
	touch $@

$(VENV)/.demo: $(VENV)/.base requirements/demo.txt
	$(INSTALL) -r requirements/demo.txt
	touch $@

$(VENV)/.test: $(VENV)/.base requirements/demo.txt requirements/test.txt
	$(INSTALL) -r requirements/test.txt
	touch $@

# The tests run against a wheel, as users do. The build folder is kept, so this is incremental.
$(VENV)/.installed: $(VENV)/.base $(PACKAGE_FILES)
	rm -rf build/dist
	$(PIP) wheel . --no-build-isolation --no-deps -w build/dist --config-settings=build-dir=build/wheel
	$(PIP) install --force-reinstall --no-deps --no-index build/dist/*.whl
	touch $@
