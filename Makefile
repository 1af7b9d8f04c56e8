PYTHON ?= python3
TORCH ?= 2.13.0
TESTS ?=
GPU_PYTHON ?= 3.12

VENV := .venv/torch-$(TORCH)
BIN := $(VENV)/bin
UV := .venv/uv/bin/uv
# uv does not read pip's settings; a local folder of wheels that pip knows serves it too.
INSTALL := $(UV) pip install --quiet $(addprefix --find-links ,$(PIP_FIND_LINKS))
# Pip takes only wheels with exactly the tags that it is given.
MANYLINUX := _2_28 _2_27 _2_26 _2_17 2014 2010
# Without cached bytecode, every import of torch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint bench soak conformance trainers test-slurm fuzz sanitize dist test-install
.PHONY: bench-copies gpu-wheels test-gpu clean

setup: $(VENV)/installed

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

$(VENV)/installed: pyproject.toml setup.py $(wildcard csrc/*) | $(UV)
	test -x $(BIN)/python || $(UV) venv --quiet --python .venv/uv/bin/python $(VENV)
	$(INSTALL) --python $(VENV) torch==$(TORCH) --group dev --reinstall-package hangless --editable '.[demo,mpi,prometheus,stacks,pytest]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/hangless demo

# Much of the suite waits for timeouts, so it takes more workers than cores to keep two cores busy.
test: setup
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The peers of benchmarks/recovery.py get an environment of their own. One that fails to install is skipped.
# torchft does not import with the newest opentelemetry-sdk.
bench: PEERS = .venv/peers-$(TORCH)
bench: setup
	$(INSTALL) --python $(VENV) torch==$(TORCH) --group bench
	mkdir -p build && $(BIN)/hangless bench --json > build/bench.json
	$(BIN)/python benchmarks/plot.py build/bench.json build/speed.png
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/busy.py
	$(BIN)/hangless bench faults
	$(BIN)/python benchmarks/watch.py
	$(BIN)/python benchmarks/harness.py
	$(BIN)/python benchmarks/shrink.py
	-test -x $(PEERS)/bin/python || $(UV) venv --quiet --python .venv/uv/bin/python $(PEERS)
	-$(INSTALL) --compile-bytecode --python $(PEERS) torch==$(TORCH) numpy torchft==0.2.0 'opentelemetry-sdk==1.39.*'
	-$(INSTALL) --compile-bytecode --python $(PEERS) torch==$(TORCH) numpy nvidia-resiliency-ext==0.4.1
	$(BIN)/python benchmarks/recovery.py --peers $(PEERS)
	$(BIN)/python benchmarks/snapshots.py
	$(BIN)/python benchmarks/hosts.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/explain.py
	$(BIN)/python benchmarks/gpu_calls.py
	$(MAKE) bench-copies

bench-copies:
	mkdir -p build
	$(CC) -std=gnu11 -O2 -Wall -Werror -D_GNU_SOURCE -Icsrc benchmarks/copies.c csrc/view.c -o build/copies
	build/copies

# The long runs set their own load, so they run alone. Pytest's status 5 says that TESTS selected nothing there.
soak: setup
	$(BIN)/pytest --numprocesses 3 tests/soak/test_random_faults.py $(TESTS) || test $$? = 5
	$(BIN)/pytest tests/soak/test_random_recoveries.py $(TESTS) || test $$? = 5
	$(BIN)/pytest --capture no tests/soak/test_long_runs.py $(TESTS) || test $$? = 5

conformance: setup
	$(BIN)/pytest --capture no tests/conformance $(TESTS)

trainers: setup
	$(INSTALL) --python $(VENV) torch==$(TORCH) --group trainers
	$(BIN)/pytest tests/trainers $(TESTS)

# Needs root, and Debian or Ubuntu unless Slurm is installed.
test-slurm: setup
	bash tests/slurm/scripts/install.sh
	$(BIN)/pytest tests/slurm $(TESTS)

fuzz: setup
	$(BIN)/python tests/fuzz/fuzz_explain.py --seconds 120

# A copy of the package with an instrumented core. CFLAGS=-DHANGLESS_BASELINE_LOOPS leaves AVX2 out.
sanitize: setup
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r src/hangless build/sanitize/
	$(CC) -shared -fPIC -std=gnu11 -O1 -g -ffp-contract=off -pthread -Wall -Werror $(CFLAGS) \
		-fsanitize=address,undefined -fno-sanitize-recover=all -DPy_LIMITED_API=0x030A0000 -D_GNU_SOURCE \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		csrc/*.c -lm -o build/sanitize/hangless/_native.abi3.so
	PYTHONPATH=$(CURDIR)/build/sanitize PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest $(or $(TESTS),tests/c10d/calls tests/engines/multihost/test_results_between_hosts.py tests/rank/test_mismatches.py tests/group/test_teardown.py tests/group/cuda/test_repeated_cuda_calls.py tests/group/cuda/test_faults_on_streams.py tests/compat/test_environment.py)

dist: | $(UV)
	$(UV) build --quiet --clear --python .venv/uv/bin/python

test-install: dist
	INSTALL='$(CURDIR)/$(INSTALL)' UV='$(CURDIR)/$(UV)' TORCH=$(TORCH) bash tests/install.sh

# Fetches what test-gpu installs, for an x86-64 machine that has Python $(GPU_PYTHON) and reaches no registry.
gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --dest .gpu-wheels --only-binary :all: --implementation cp \
		--python-version $(GPU_PYTHON) $(patsubst %,--platform manylinux%_x86_64,$(MANYLINUX)) \
		--requirement tests/gpu/requirements.txt setuptools

# With the torch that $(PYTHON) has.
test-gpu:
	$(PYTHON) tests/gpu/run.py $(TESTS)

clean:
	rm -rf .venv .gpu-wheels build dist src/*.egg-info src/hangless/*.so
