PYTHON ?= python3
# One more than two cores, since some tests wait.
WORKERS ?= 3
# The kernel gives malloc huge pages, and malloc keeps 64 MiB in hand, so that a new tensor seldom faults page by page.
MALLOC := GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo test test-peers lint

install: .venv/installed

demo: .venv/installed
	rm -rf runs/tiny
	$(BIN)/archspan train tiny
	$(BIN)/archspan generate model.path=runs/tiny 'generate.prompt=The value of' generate.max_tokens=120 generate.temperature=0.5

test: .venv/installed-dev
	$(MALLOC) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder

test-peers: .venv/installed-dev .venv-peers/installed
	$(BIN)/pytest tests/peers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch $@ .venv/installed

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	.venv-peers/bin/pip install --quiet --no-deps speculators==0.9.0  # its own pins conflict with the others'
	touch $@
