PYTHON ?= python3
VENV ?= .venv
# Test processes. The GPU lane's time goes into compiling, so it wants many more than there are GPUs.
JOBS ?= auto
GPU_JOBS ?= 14
# For test-triton. The default is the newest release that Rapt supports; requirements-dev.txt pins the oldest.
TRITON ?= 3.9.0

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
OTHER_TRITON := $(VENV)/triton-$(TRITON)
WITH_OTHER_TRITON := PYTHONPATH=$(abspath $(OTHER_TRITON)) TRITON_UNDER_TEST=$(TRITON)
# For test-newest: the environment of requirements-newest.txt.
NEWEST := $(VENV)/newest
# For test-engines. Each is installed over one of the two environments, without the dependencies that need a GPU.
ENGINES := vllm-0.26 vllm-0.36 sglang-0.5 sglang-1.0
NEWEST_ENGINES := vllm-0.36 sglang-1.0
RUN_TESTS := -m pytest -q --dist worksteal
PYTEST := $(BIN)/python $(RUN_TESTS)
HOST_LANE := -n $(JOBS) -m "not (interpreter or offline or gpu)"
# Most installed modules are never imported, so each is left to be compiled, and kept, at its first import.
RUN_PIP := -m pip install --quiet --disable-pip-version-check --no-compile
PIP_INSTALL := $(BIN)/python $(RUN_PIP)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-triton install-newest install-engines demo lint performance-page
.PHONY: test test-host test-interpreter test-offline test-gpu test-triton test-newest test-engines
.NOTPARALLEL:

demo: $(INSTALLED)
	$(BIN)/rapt demo

install: $(INSTALLED)

install-triton: $(OTHER_TRITON)/.installed

install-newest: $(NEWEST)/.requirements

install-engines: $(ENGINES:%=$(VENV)/engines/%/.installed)

# Each lane is a process of its own; tests/conftest.py says why.
test: test-host test-interpreter test-offline test-gpu

test-host: $(INSTALLED)
	$(PYTEST) $(HOST_LANE)

test-interpreter: $(INSTALLED)
	$(call where,importlib.util.find_spec("triton"),Triton,TRITON_INTERPRET=1 $(PYTEST) -n $(JOBS) -m interpreter)

test-offline: $(INSTALLED)
	$(call where,importlib.util.find_spec("triton"),Triton,$(PYTEST) -n $(JOBS) -m offline)

test-gpu: $(INSTALLED)
	$(call where,importlib.import_module("torch").cuda.is_available(),a GPU,$(PYTEST) -n $(GPU_JOBS) --dist loadgroup -m gpu)

# Not part of `test`, since it downloads.
test-triton: $(INSTALLED) install-triton
	$(WITH_OTHER_TRITON) $(PYTEST) -n $(JOBS) -m offline tests/runtime/test_triton_versions.py
	$(WITH_OTHER_TRITON) TRITON_INTERPRET=1 $(PYTEST) -m interpreter tests/runtime/test_triton_versions.py

# The host lane on newer releases of torch and transformers. Not part of `test`, since it downloads.
test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/python $(RUN_TESTS) $(HOST_LANE)

# Not part of `test`, since it downloads. Two at a time: each has one process.
test-engines: $(INSTALLED) $(NEWEST)/.installed install-engines
	printf '%s\n' $(ENGINES:%=test-engine-%) | xargs -P 2 -n 1 $(MAKE) --no-print-directory

test-engine-%: PYTHON_OF = $(if $(filter $*,$(NEWEST_ENGINES)),$(NEWEST),$(VENV))/bin/python
test-engine-%: export PYTHONPATH = $(abspath $(VENV)/engines/$*)
test-engine-%: $(VENV)/engines/%/.installed
	$(PYTHON_OF) -m pytest -q tests/engines -m "not (offline or gpu)"
	$(if $(filter vllm-%,$*),$(PYTHON_OF) -m pytest -q tests/engines/test_vllm_offline.py -m offline)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# From the runs in docs/performance/*.json.
performance-page: $(INSTALLED)
	$(BIN)/python -m tools.performance_page

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): requirements-dev.txt pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) -r requirements-dev.txt -e .
	touch $@

$(OTHER_TRITON)/.installed: | $(BIN)/pip
	$(PIP_INSTALL) --no-deps --upgrade --target $(@D) triton==$(TRITON)
	touch $@

$(VENV)/engines/%/.installed: tests/engines/%.txt | $(BIN)/pip
	$(PIP_INSTALL) --no-deps --upgrade --target $(@D) -r $<
	touch $@

$(NEWEST)/.requirements: requirements-newest.txt
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python $(RUN_PIP) -r $<
	touch $@

# Apart from the requirements, which may be installed beside `make install`: two builds of Rapt at once would clash.
$(NEWEST)/.installed: $(NEWEST)/.requirements pyproject.toml
	$(NEWEST)/bin/python $(RUN_PIP) --no-build-isolation -e .
	touch $@

# $(call where,Python condition,what it stands for,command) runs the command, or says what the machine lacks.
where = @lacks=$$($(BIN)/python -c 'import importlib.util; print("" if $(1) else "$(2)")') && \
	if [ -z "$$lacks" ]; then set -x; $(3); else echo "$@: skipped, as it needs $$lacks"; fi
