# STACK=legacy uses TensorFlow 2.15, which needs Python 3.11 or older.
STACK ?= current
PYTHON ?= python3

VENV := $(if $(filter legacy,$(STACK)),.venv-legacy,.venv)
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup --durations=25

.PHONY: quickstart test test-fast test-core test-slow test-clusters lint horovod soak two-hosts bazel-test test-matrix bench bench-scaling bench-predict bench-search bench-tables baselines

quickstart: $(READY)
	$(BIN)/estimator-harness train digits

test: $(READY)
	@$(MAKE) --no-print-directory horovod || { [ -z "$$CI" ] && \
		echo "Horovod could not be built, so its tests are skipped."; }
	$(PYTEST) -m 'not slow and not real_cluster' $(TESTS)

test-fast: $(READY)
	$(PYTEST) tests/loop tests/config tests/test_layout.py

# What leans most on TensorFlow's version. CI has time for no more than this on the legacy stack.
CORE := compat graphs gradients/test_gradients.py keras/test_keras_fit.py storage/test_format.py \
	end_to_end/test_stock_equality.py embedding/test_sharding.py \
	$(addprefix estimator/test_,hooks.py iterator_state.py validation.py exporters.py) \
	cluster/test_workers.py::test_the_collective_ops_against_numpy \
	serving/test_predict_files.py::test_tfrecords scripts/test_bert.py scripts/test_meaning.py

test-core: horovod
	$(PYTEST) -m 'not slow and not any_stack' $(addprefix tests/,$(CORE))

test-slow: horovod
	$(PYTEST) -m slow $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

horovod: $(VENV)/.horovod

soak: $(READY)
	$(BIN)/python tests/soak.py

# Needs root, and: apt install iproute2 libpmix-dev munge openssh-server slurm-wlm
test-clusters: horovod
	$(BIN)/pytest -q -m real_cluster $(TESTS)

two-hosts:
	$(MAKE) test-clusters TESTS='-k sshd'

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

$(READY): pyproject.toml setup.py constraints/$(STACK).txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints/$(STACK).txt -e '.[dev,gcs,models,mpi,s3]'
	$(BIN)/python -m compileall -q estimator_harness
	touch $@

$(VENV)/.horovod: $(READY)
	$(BIN)/estimator-harness install-horovod
	touch $@
