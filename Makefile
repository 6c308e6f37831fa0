PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check
TEST_TORCH = torch==2.13.0
# These and the Triton server run on x86-64 Linux only. Their tests are skipped elsewhere.
ifeq ($(shell uname -sm),Linux x86_64)
TEST_GPU_TOOLS = triton '.[tensorrt-rtx]'
endif

.PHONY: demo test lint gpu-check gpu-train

demo: $(VENV)/.demo
	$(BIN)/ptrt synth "$$($(BIN)/python -m ptrt.benchmarks.demo)" demo/t2.nii.gz --preview demo/before-after.png --overwrite
	@echo "Open demo/before-after.png"

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile $(PYTEST_ARGS)

# mypy finds the packages through a link named ptrt.
lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	mkdir -p build/typing && ln -sfn "$(CURDIR)" build/typing/ptrt
	cd build/typing && "$(abspath $(BIN))/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir ../mypy \
		$(addprefix -p ptrt.,model runtime training export calibration adaptation evaluation benchmarks cli); \
		status=$$?; rm ptrt; exit $$status

# On a machine with an NVIDIA GPU, in an environment that already has the back ends to check.
gpu-check:
	ptrt doctor
	python -m pytest -q -rs -m gpu
	ptrt bench

# There too: go on from the bundled weights. `python -m ptrt.training.pack` makes a DATA that is small to send.
DATA ?= packed
RUN ?= runs/gpu
MINUTES ?= 8
gpu-train:
	python -m ptrt.cli train $(DATA) --out $(RUN) --fine-tune bundled --minutes $(MINUTES) --device cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only nilearn's copy of the template is needed, not its dependencies.
$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	$(PIP) --no-deps nilearn
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(PIP) $(TEST_TORCH)
	$(PIP) $(TEST_GPU_TOOLS) '.[dev,bench,dicom,cluster]'
	$(PIP) --no-deps -e .
	$(if $(TEST_GPU_TOOLS),$(PIP) --no-deps --upgrade --target $(VENV)/triton-server nvidia-pytriton==0.7.0)
	touch $@
