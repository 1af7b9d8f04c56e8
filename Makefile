PYTHON ?= python3
TORCH ?= 2.13.0
TESTS ?=

VENV := .venv/torch-$(TORCH)
BIN := $(VENV)/bin
UV := .venv/uv/bin/uv
# uv does not read pip's settings; a local wheel folder that pip knows serves it too.
INSTALL := $(UV) pip install --quiet --python $(BIN)/python $(addprefix --find-links ,$(PIP_FIND_LINKS))

.PHONY: setup demo test lint clean

setup: $(VENV)/installed

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

$(VENV)/installed: pyproject.toml setup.py $(wildcard csrc/*) | $(UV)
	test -x $(BIN)/python || $(UV) venv --quiet --python .venv/uv/bin/python $(VENV)
	$(INSTALL) --compile-bytecode torch==$(TORCH) --group dev --reinstall-package hangless --editable '.[demo,stacks,pytest]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/hangless demo

test: setup
	$(BIN)/pytest $(TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv build dist src/*.egg-info src/hangless/*.so
