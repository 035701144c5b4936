PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start thousands of processes, which must not each compile the source.
PYTEST := $(BIN)/python -m compileall -q inference_engine plugins && $(BIN)/python -m pytest -n auto --maxprocesses 4 -q

.PHONY: demo test test-slow lint bench

demo: $(VENV)/installed-vision
	$(BIN)/inference-engine predict examples/digits_detector/detector.yaml examples/digits_detector/board.png

test: $(VENV)/installed-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed-test
	$(PYTEST) -m slow

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/installed-test
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# The tests' converter and example runtime would bring torch, which neither needs here.
WITHOUT_DEPENDENCIES_test := pnnx "executorch>=1.6" "nvidia-cuda-runtime>=13,<14"

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(WITHOUT_DEPENDENCIES_$*),$(BIN)/python -m pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES_$*))
	touch $@
