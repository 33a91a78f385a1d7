# STACK=legacy uses TensorFlow 2.15, which needs Python 3.11 or older.
STACK ?= current
PYTHON ?= python3

VENV := $(if $(filter legacy,$(STACK)),.venv-legacy,.venv)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
READY := $(VENV)/.ready
PUBLISHED := $(VENV)/published
INSTALL := $(BIN)/pip install --quiet -c constraints/$(STACK).txt
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder --durations=25

# Building graphs is mostly small allocations, for which jemalloc on huge pages is quicker than
# the allocators of glibc and Python. The tests use it where it is installed.
JEMALLOC := $(firstword $(wildcard /usr/lib/*/libjemalloc.so.2))
MALLOC_CONF := thp:always,metadata_thp:always,narenas:2,dirty_decay_ms:60000
ALLOCATOR := $(if $(JEMALLOC),LD_PRELOAD=$(JEMALLOC) MALLOC_CONF=$(MALLOC_CONF) PYTHONMALLOC=malloc)

.PHONY: quickstart test test-fast test-core test-long test-slow soak test-asan test-published test-clusters lint horovod bazel-test test-matrix bench bench-scaling bench-predict bench-search bench-tables baselines

quickstart: $(INSTALLED)
	$(BIN)/estimator-harness train digits

test: $(READY)
	@$(MAKE) --no-print-directory horovod || { [ -z "$$CI" ] && \
		echo "Horovod could not be built, so its tests are skipped."; }
	$(ALLOCATOR) $(PYTEST) -m 'not slow and not real_cluster' $(TESTS)

test-fast: $(READY)
	$(PYTEST) tests/loop tests/config tests/test_layout.py

# What leans most on TensorFlow's version. CI has time for no more than this on the legacy stack.
CORE := compat graphs gradients/test_gradients.py keras/test_keras_fit.py storage/test_format.py \
	end_to_end/test_stock_equality.py embedding/test_sharding.py \
	$(addprefix estimator/test_,hooks.py iterator_state.py validation.py exporters.py) \
	cluster/test_workers.py::test_the_collective_ops_against_numpy \
	serving/test_predict_files.py::test_tfrecords kernels/test_kernels.py scripts/test_meaning.py

test-core: horovod
	$(PYTEST) -m 'not slow and not any_stack' $(addprefix tests/,$(CORE))

# The tests that CI leaves out. A part that fails does not keep the others from running.
test-long:
	$(MAKE) --keep-going --jobs=1 test-slow soak test-asan test-published test-clusters

test-slow: horovod
	$(ALLOCATOR) $(PYTEST) -m slow $(TESTS)

soak: $(READY)
	$(BIN)/python tests/soak.py

# On a copy, which has kernels of its own. Python and TensorFlow free little at exit.
test-asan: $(READY)
	copy=$$(mktemp -d) && trap 'rm -r "$$copy"' EXIT && \
	cp -r estimator_harness tests pyproject.toml "$$copy" && cd "$$copy" && \
	c++ -std=c++17 -O1 -g -fsanitize=address -ffp-contract=off -fPIC -shared -pthread \
		estimator_harness/kernels/native/*.cc -o estimator_harness/kernels/_native.abi3.so && \
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(abspath $(BIN))/python -m pytest -qs tests/kernels/test_kernels.py

test-published: $(PUBLISHED)/.installed
	PYTHONPATH=.:tests $(BIN)/python tests/published/repeat.py $(PUBLISHED) $(PROGRAMS)

# Needs root, and: apt install iproute2 libpmix-dev munge openssh-server slurm-wlm
test-clusters: horovod
	$(BIN)/pytest -q --durations=25 -m real_cluster $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

horovod: $(VENV)/.horovod

bazel-test: horovod
	PATH="$(abspath $(BIN)):$$PATH" "$$(bazel/find)" test --config=offline $(or $(TARGETS),//...)

test-matrix: $(READY)
	$(BIN)/python tests/matrix.py $(PAIRS)

bench-search: $(READY)
	$(BIN)/python benchmarks/search.py

bench: horovod
	$(BIN)/python benchmarks/speed/compare.py $(BENCH)
	$(if $(BENCH),,@$(MAKE) --no-print-directory bench-scaling bench-predict)

bench-scaling: $(READY)
	$(BIN)/python benchmarks/scaling/compare.py

bench-predict: $(READY)
	$(BIN)/python benchmarks/predict.py

bench-tables: horovod
	$(BIN)/python benchmarks/tables.py

baselines: $(READY)
	$(BIN)/python benchmarks/baselines.py

$(INSTALLED): pyproject.toml setup.py constraints/$(STACK).txt $(wildcard estimator_harness/kernels/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) -e '.[models]'
	$(BIN)/python -m compileall -q estimator_harness
	touch $@

$(READY): $(INSTALLED)
	$(INSTALL) -e '.[dev,gcs,models,mpi,s3]'
	touch $@

$(VENV)/.horovod: $(READY)
	$(BIN)/estimator-harness install-horovod
	touch $@

# In a folder of their own, which only `make test-published` puts on Python's path.
$(PUBLISHED)/.installed: tests/published/requirements.txt | $(READY)
	rm -rf $(PUBLISHED)
	$(BIN)/pip install --quiet --no-deps --target $(PUBLISHED) -r $<
	touch $@
