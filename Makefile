# Each target sets up what it needs in .venv. To use a ready interpreter and install nothing: make test PYTHON=python3
# ARGS is passed on: make test ARGS="-k beams", make bench ARGS="--peer PYTHON single beam4".

MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
WORKERS ?= e,p,d
PACKAGES := . proto common core services/encoder services/prefill services/decode router gateway

ifneq ($(origin PYTHON), command line)
PYTHON := .venv/bin/python
INSTALLED := .venv/installed
TOOLS := $(if $(shell command -v micromamba),.venv/tools/installed)
else
export PYTHONPATH := $(subst $() ,:,$(strip $(abspath $(PACKAGES)) $(PYTHONPATH)))
endif
export PATH := $(PATH):$(CURDIR)/.venv/tools/bin

PROTOC = $(PYTHON) -m grpc_tools.protoc -Iproto --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) \
	proto/tercet_proto/*.proto

.PHONY: run test test-gpu rehearse test-clients chaos bench lint proto schema

run: $(INSTALLED)
	$(PYTHON) -m tercet serve $(MODEL) --workers $(WORKERS) $(ARGS)

test: $(INSTALLED) $(TOOLS)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses 2 $(ARGS)

test-gpu: $(INSTALLED)
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make test-gpu needs a CUDA GPU.')"
	$(PYTHON) -m pytest tests/core tests/gpu tests/engine/test_decoding.py
	$(PYTHON) -m bench --scale gpu --runs 1 $(ARGS)

rehearse: $(INSTALLED)
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTHON) -m pytest tests/rehearsal $(ARGS)

test-clients: $(INSTALLED) $(if $(INSTALLED),.venv/clients/installed)
	$(PYTHON) -m pytest -m clients $(ARGS)

chaos: $(INSTALLED)
	$(PYTHON) -m pytest -m chaos $(ARGS)

bench: $(INSTALLED)
	$(PYTHON) -m bench $(ARGS)

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"
	rm -rf build/stubs && mkdir -p build/stubs && $(call PROTOC,build/stubs)
	cd build/stubs && for stub in tercet_proto/*; do \
		cmp $$stub ../../proto/$$stub || { echo "Run: make proto"; exit 1; }; done

proto: $(INSTALLED)
	$(call PROTOC,proto)

schema: $(INSTALLED)
	$(PYTHON) deploy/helm/schema.py

.venv/bin/python:
	python$(file < .python-version) -m venv .venv

.venv/installed: requirements.txt pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --requirement requirements.txt
	.venv/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# The outside tools have their own environment, which borrows torch and the rest from .venv.
.venv/clients/installed: tests/clients/requirements.txt .venv/installed
	.venv/bin/python -m venv .venv/clients
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo .venv/clients/lib/python*/site-packages)/development.pth
	.venv/clients/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv/tools/installed: tests/programs.txt | .venv/bin/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/tools --channel conda-forge --file $<
	touch $@
