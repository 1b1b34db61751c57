# `make demo` and `make test` create a virtual environment and install what they need. See docs/contributing.md.

VENV ?= .venv
PYTHON ?= python3
# More pip constraints, separated by spaces: PINS="torch==2.11.0 torchvision==0.26.0"
PINS ?=
# A prefix for the demo's and the tests' command: RUN="env CUDA_VISIBLE_DEVICES="
RUN ?=
# Each worker loads its own torch, and on a GPU its own CUDA context.
WORKERS ?= 2
TESTS ?=
# For `make gpu`: a folder of wheels for what the machine lacks, and arguments such as "cuda bandwidth --quick".
WHEELS ?= wheels
STAGES ?=

# graphtrack calls private parts of torch, and is tested up to this release.
TESTED := torch<2.17
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet

.PHONY: demo test lint gpu FORCE

demo: $(VENV)/installed-html
	$(RUN) $(BIN)/graphtrack demo

test: $(VENV)/installed-test
	OMP_NUM_THREADS=1 $(RUN) $(BIN)/pytest -n $(WORKERS) --dist=worksteal $(TESTS)

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It uses $(PYTHON)'s own torch and no network, and installs only into build/.
gpu: SITE := $(abspath build/gpu/site)
gpu:
	rm -rf $(SITE) build/lib
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --no-compile --target $(SITE) . $(wildcard $(WHEELS)/*.whl)
	@PYTHONPATH=$(SITE)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -c 'import importlib.util, sys; \
		missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]; \
		sys.exit(missing and f"$(PYTHON) lacks {missing}. Put wheels in $(WHEELS)/: see docs/contributing.md." or 0)' \
		torch numpy networkx msgspec click rich jinja2 pytest xdist hypothesis
	PYTHONPATH=$(SITE)$${PYTHONPATH:+:$$PYTHONPATH} OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 \
		$(RUN) $(PYTHON) -m benchmarks.gpu_report --workers $(WORKERS) $(STAGES)

# Each is named after the extra that it installs.
$(VENV)/installed-%: pyproject.toml $(VENV)/pins.txt
	@echo "Installing graphtrack[$*] into $(VENV). With torch, that can take a few minutes."
	$(INSTALL) --constraint $(VENV)/pins.txt --editable '.[$*]'
	@touch $@

# Rewritten only when it changes, so that new pins install again and the same ones do not.
$(VENV)/pins.txt: FORCE | $(BIN)/pip
	@printf '%s\n' $(foreach pin,$(TESTED) $(PINS),'$(pin)') > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "graphtrack needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
