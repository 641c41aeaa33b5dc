PYTHON ?= python3
CUDA ?= cuda12
BIN := .venv/bin
DEMO := simulate --model Meta-Llama-3.1-8B --gpu rtxpro6000 --input-len 1024 --output-len 256 \
	--num-prompts 2000 --request-rate 6 --sensitivity

.PHONY: demo test quick gpu lint install-check check-python

demo: .venv/.installed
	$(BIN)/jaxsim $(DEMO)

test: .venv/.installed-dev
	$(BIN)/pytest -n 2

quick: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m "not slow"

# On a machine with NVIDIA GPUs. The benchmark fails if JAX sees none, where the tests would skip.
gpu: .venv/.installed-dev
	$(BIN)/pip install --quiet "jax[$(CUDA)]==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"
	$(BIN)/pytest tests/test_sweep_processes.py -k gpu
	$(BIN)/python benchmarks/sweep_gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the last commit as users would, as a wheel and from a git URL, and runs the demo away from the checkout.
install-check: check-python
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	git clone --quiet . "$$scratch/clone"; \
	$(PYTHON) -m venv "$$scratch/venv"; \
	cd "$$scratch"; \
	venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone; \
	rm -rf clone; \
	for source in dist/*.whl "git+file://$$(printf %s "$(CURDIR)" | sed 's/ /%20/g')"; do \
		venv/bin/pip install --quiet "$$source"; \
		venv/bin/jaxsim $(DEMO); \
		venv/bin/pip uninstall --quiet --yes jaxsim-llm; \
	done

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "jaxsim needs Python 3.11 or newer, and '$(PYTHON)' is not. Name one: make PYTHON=python3.12" >&2; exit 1; }

# The target is pip because a venv that failed half-way has a python but no pip.
$(BIN)/pip:
	@$(MAKE) --no-print-directory check-python
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
