# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo serve install test lint generate bench chaos peeking

demo: install
	$(BIN)/banditd demo

serve: install
	$(BIN)/banditd serve

install: .venv/installed

# Many tests spend their time waiting, so there are more workers than most machines have cores.
test: .venv/installed-dev
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	luacheck --quiet --no-color service
	buf lint proto
	scripts/generate --check

generate: .venv/installed-dev
	scripts/generate

# ALL=1 adds the slow and the rarer measures.
bench: .venv/installed-dev
	$(BIN)/python -m tests.load.bench $(if $(ALL),--all)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.faults.chaos

# The longest files come first, and the figures are printed at the end.
peeking: .venv/installed-dev
	PEEKING_RUNS=100 $(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder -v -rA --timeout 0 \
		tests/stats/test_peeking.py tests/site/test_plan.py tests/stats/test_error_rates.py \
		tests/rpc/test_segment_peeking.py tests/cli/test_simulate.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("banditd needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/installed
