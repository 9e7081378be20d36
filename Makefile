PYTHON ?= python3
BIN := .venv/bin
RUNTIME_STAMP := .venv/.runtime-installed
DEV_STAMP := .venv/.dev-installed

# uv is several times faster than pip. pip is the fallback because only it reads pip.conf.
install = $(BIN)/uv pip install --python $(BIN)/python $(1) || $(BIN)/pip install $(1)

# uv installs no bytecode, so without a cache every process would compile torch and transformers.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-zero-gpu lint assets screenshots browser

run: $(RUNTIME_STAMP)
	$(BIN)/ppc serve

test: $(DEV_STAMP) browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15

# The real `spaces` package needs the Python and the torch of a Space.
SPACE_PYTHON ?= 3.12
SPACE_ENVIRONMENT ?= .venv/space
test-zero-gpu: | $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python $(SPACE_PYTHON) $(SPACE_ENVIRONMENT)
	$(BIN)/uv pip install --python $(SPACE_ENVIRONMENT) --requirement requirements.txt \
		$(shell grep -o 'torch==[0-9.]*' scripts/deploy.py) spaces hypothesis playwright pytest
	$(SPACE_ENVIRONMENT)/bin/pytest tests/test_zero_gpu.py

lint: $(DEV_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

assets: $(RUNTIME_STAMP)
	$(BIN)/python scripts/build_assets.py
	$(BIN)/python -m scripts.build_first_screen

screenshots: $(DEV_STAMP) browser
	$(BIN)/python -m scripts.screenshots

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt uv

$(RUNTIME_STAMP): pyproject.toml requirements.txt requirements-dev.txt | $(BIN)/uv
	$(call install,--constraint requirements-dev.txt --editable .)
	touch $@

$(DEV_STAMP): $(RUNTIME_STAMP)
	$(call install,--requirement requirements-dev.txt)
	touch $@

# Use an installed Chromium or Chrome. Otherwise install Debian's as root, or else Playwright's.
IS_ROOT := $(filter 0,$(shell id -u))
ifneq ($(shell command -v chromium || command -v chromium-browser || command -v google-chrome),)
browser:
else ifneq ($(and $(IS_ROOT),$(shell grep -sx ID=debian /etc/os-release)),)
browser:
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium
else
browser: $(DEV_STAMP)
	$(BIN)/playwright install $(if $(IS_ROOT),--with-deps) --only-shell chromium
endif
