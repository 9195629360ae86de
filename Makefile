PYTHON ?= python3
BIN := .venv/bin

DEVICE ?= cuda

.PHONY: demo test lint gpu install clean

demo: install
	$(BIN)/funnel-bo search Pt55 --potential emt --budget 40

test: install
	$(BIN)/pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It installs nothing, since a GPU machine has its own torch: it uses .venv if there is one, and otherwise $(PYTHON).
gpu:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py --device $(DEVICE)

install: .venv/installed

# Drops the compiled code, which numba keeps even when a function that it calls has changed.
clean:
	find funnel_bo -name '*.nb[ic]' -delete

# torch goes first and alone, so that nothing else picks its version.
.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements.lock)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@
