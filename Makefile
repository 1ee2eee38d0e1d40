PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
BIN = $(VENV)/bin

.PHONY: demo test test-lowest check bench

demo: $(VENV)/.demo
	$(BIN)/gunicorn --chdir examples/flask_app --bind 127.0.0.1:$(PORT) \
		-k essessey_sync.gunicorn.Worker --workers 2 --threads 8 app:app

test: check
	sh scripts/install-test-programs.sh
	$(BIN)/pytest -n 3 --dist worksteal

test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) scripts/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet -r requirements-dev.txt -c .venv-lowest/constraints.txt
	.venv-lowest/bin/pytest -n 3 --dist worksteal -m "not slow"

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY="codec server"` runs some of the suites.
bench: $(VENV)/.dev
	sh scripts/install-test-programs.sh
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.cfg examples/flask_app/requirements.txt | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[flask,gunicorn]" -r examples/flask_app/requirements.txt
	touch $@

$(VENV)/.dev: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/gunicorn-23 gunicorn==23.0.0
	touch $@
