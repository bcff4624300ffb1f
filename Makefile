PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

BENCH := $(VENV)-bench
OLDEST := $(VENV)-oldest
FREE := $(VENV)-free-threaded
FREE_PYTHON ?= python3.14t
BENCHMARKS ?= race engine latency operators large_table files autotune packing loaders resume service worker serving bulk_api scale free_threads

.PHONY: demo test pytorch test-oldest test-free-threaded test-threads lint wheel docs
.PHONY: bench bench-free-threaded clean

demo: $(VENV)/.demo
	$(BIN)/python examples/word_stats.py

# Compiled first, as the tests start many processes, and those may be set to write no bytecode.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q pipeline ops tests examples
	$(BIN)/pytest -q --numprocesses=2 --dist=loadgroup

# Adds PyTorch and the libraries around it, without which `make test` skips their tests.
pytorch: $(VENV)/.pytorch

# Every dependency and extra at the lowest version that pyproject.toml allows.
test-oldest:
	mkdir -p $(OLDEST)
	sed -n '/^dependencies/,/^all =/p' pyproject.toml | sed 's/\[binary\]//' \
		| grep -oE '[a-z][a-z0-9.-]*>=[0-9.]+' | sed 's/>=/==/' > $(OLDEST)/pins.txt
	$(MAKE) test VENV=$(OLDEST) PINS="--constraint $(OLDEST)/pins.txt"

# PYTHON_GIL=0 keeps an extension from turning the GIL back on.
test-free-threaded: $(FREE)/.extras
	$(FREE)/bin/python -m compileall -q pipeline ops tests examples
	PYTHON_GIL=0 $(FREE)/bin/pytest -q --numprocesses=2 --dist=loadgroup

# The part of that which CI runs: actors, parallel calls and a short stress test.
test-threads: $(FREE)/.pytest
	PYTHON_GIL=0 $(FREE)/bin/pytest -q --numprocesses=2 --pipelines 30 tests/threads \
		tests/state/test_mailbox.py tests/operators/test_blocking_never_hangs.py \
		tests/promises/test_stress.py

# The last two check users' programs. The variable keeps pyright from asking for a newer release.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p pipeline -p ops
	$(BIN)/lint-imports
	$(BIN)/mypy --config-file tests/typing/mypy.ini
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python --project tests/typing

wheel: $(VENV)/.made
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$scratch" .; \
	$(PYTHON) -m venv "$$scratch/env"; \
	cp examples/word_stats.py "$$scratch"; cd "$$scratch"; \
	env/bin/python -m pip install --quiet ./*.whl; \
	env/bin/python word_stats.py; \
	ls env/lib/*/site-packages/pipeline/py.typed env/lib/*/site-packages/ops/py.typed

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

bench: $(BENCH)/.installed
	$(BENCH)/bin/python -m compileall -q pipeline ops examples benchmarks
	set -e; for name in $(BENCHMARKS); do $(BENCH)/bin/python -m benchmarks.$$name; done

bench-free-threaded: $(FREE)/.pytest
	$(FREE)/bin/python -m benchmarks.free_threads

clean:
	rm -rf $(VENV) $(BENCH) $(OLDEST) $(FREE) site

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --editable ".[progress]"
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group dev $(PINS)
	touch $@

# PyTorch comes first, so that no package that needs it brings another build.
$(VENV)/.pytorch: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --group pytorch
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group dev --group ci $(PINS)
	touch $@

$(VENV)/.docs: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --group docs
	touch $@

$(FREE)/.pytest: pyproject.toml
	$(FREE_PYTHON) -m venv $(FREE)
	$(FREE)/bin/python -m pip install --quiet --only-binary :all: --editable ".[progress]" --group pytest
	touch $@

# The other extras have no wheels for that build: tests/libraries.py has their tests skip.
$(FREE)/.extras: $(FREE)/.pytest
	$(FREE)/bin/python -m pip install --quiet --only-binary :all: --group test \
		--editable ".[json,metrics,parquet,process,progress,redis,remote]" protobuf
	touch $@

$(BENCH)/.installed: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet "pip>=25.1"
	$(BENCH)/bin/python -m pip install --quiet --group pytorch
	$(BENCH)/bin/python -m pip install --quiet --editable ".[all]" --group bench
	touch $@
