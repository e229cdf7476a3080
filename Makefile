# Each target sets up what it needs. All take BACKEND=name and PYTHON=path;
# demo, serve and engine take MODEL= and further flags in ARGS=.
quote = '$(subst ','\'',$(1))'
# `value` keeps a dollar sign in a path from being expanded.
model = $(call quote,$(or $(value MODEL),$(1)))

PYTHON_FLAG = $(if $(PYTHON),--python $(call quote,$(PYTHON)))
VENV := $(shell python3 scripts/setup_venv.py --choose $(PYTHON_FLAG))
OUTPUT = model_repository
BIN = $(VENV)/bin
FLAGS = $(if $(BACKEND),--backend $(call quote,$(BACKEND))) $(ARGS)
CPU = $(filter cpu,$(BACKEND))
SETUP = python3 scripts/setup_venv.py $(VENV) $(if $(CPU),--cpu) $(PYTHON_FLAG)
INSTALLED = $(VENV)/.installed$(if $(CPU),-cpu)

# The tests run make too, and must not inherit this call's variables.
MAKEOVERRIDES =
unexport ARGS BACKEND MODEL OUTPUT PYTHON VENV

.PHONY: setup demo serve engine test lint docs

setup: $(INSTALLED)

demo: setup
	$(BIN)/python scripts/demo.py $(call model,smollm2-360m) $(FLAGS)

serve: setup
	exec $(BIN)/jackstay serve $(call model,smollm2-360m) $(FLAGS)

engine: setup
	$(BIN)/jackstay repo $(call model,tinyllama) --output $(call quote,$(value OUTPUT)) $(FLAGS)

test: lint
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/python scripts/write_cli_reference.py > docs/cli.md

$(INSTALLED): pyproject.toml
	@$(SETUP)
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: pyproject.toml
	@$(SETUP) --dev
	@touch $@ $(VENV)/.installed
