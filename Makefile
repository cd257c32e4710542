PYTHON ?= python3
VENV ?= .venv
# Test processes. The GPU lane's time goes into compiling, so it wants many more than there are GPUs.
JOBS ?= auto
GPU_JOBS ?= 14

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test test-host test-interpreter test-offline test-gpu lint
.NOTPARALLEL:

demo: $(INSTALLED)
	$(BIN)/rapt demo

# Each lane is a process of its own; tests/conftest.py says why.
test: test-host test-interpreter test-offline test-gpu

test-host: $(INSTALLED)
	$(PYTEST) -n $(JOBS) -m "not (interpreter or offline or gpu)"

test-interpreter: $(INSTALLED)
	$(call where,importlib.util.find_spec("triton"),Triton,TRITON_INTERPRET=1 $(PYTEST) -n $(JOBS) -m interpreter)

test-offline: $(INSTALLED)
	$(call where,importlib.util.find_spec("triton"),Triton,$(PYTEST) -n $(JOBS) -m offline)

test-gpu: $(INSTALLED)
	$(call where,importlib.import_module("torch").cuda.is_available(),a GPU,$(PYTEST) -n $(GPU_JOBS) --dist loadgroup -m gpu)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

$(INSTALLED): requirements-dev.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

# $(call where,Python condition,what it stands for,command) runs the command, or says what the machine lacks.
where = @lacks=$$($(BIN)/python -c 'import importlib.util; print("" if $(1) else "$(2)")') && \
	if [ -z "$$lacks" ]; then set -x; $(3); else echo "$@: skipped, as it needs $$lacks"; fi
