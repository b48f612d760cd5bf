PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test pytest lint docs pictures test-gpu record

demo: .venv/installed
	$(BIN)/lanewise demo

test: .venv/installed-dev
	$(MAKE) -j2 lint docs pytest

pytest: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site, with the API reference, in site/. Any warning fails it.
docs: .venv/installed-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

# The chart of speeds and the GEMM's timeline, from the measurements in docs/benchmarks.
pictures:
	$(PYTHON) docs/pictures/draw.py

# The same test bodies on the GPU, with the packages of $(PYTHON), which must include a CUDA build of PyTorch.
test-gpu:
	PYTHONPATH=src LANEWISE_WAIT_LIMIT=5 $(PYTHON) -m pytest -q -n 8 -m gpu --require-gpu $(ARGUMENTS)

# Keeps the GPU's results, to which `make test` then holds the simulator.
record:
	$(MAKE) test-gpu ARGUMENTS="--record tests/recordings.json"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --upgrade --target .venv/oldest 'transformers[hub-kernels]==5.0.0' 'nvidia-cuda-nvrtc==13.0.*'
	touch $@ .venv/installed .venv/installed-docs

.venv/installed-docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@ .venv/installed
