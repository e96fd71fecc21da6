PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RUN := PATH="$(abspath $(BIN)):$$PATH"

.PHONY: test lint demo bench soak proto

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q fluxsched  # as a plain install does
	touch $@

$(VENV)/bin/fluxsched:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q fluxsched

test: $(VENV)/installed
	$(RUN) pytest --quiet --numprocesses 3 --dist loadgroup

lint: $(VENV)/installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

demo: $(VENV)/bin/fluxsched
	$(RUN) python docs/examples/demo.py

bench: $(VENV)/installed
	$(RUN) python -m bench

soak: $(VENV)/installed
	$(RUN) python -m tests.simulation --events 10000000

proto: $(VENV)/installed
	$(RUN) python proto/generate.py
