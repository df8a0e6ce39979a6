PYTHON ?= python3
COMPOSE ?= $(shell docker compose version >/dev/null 2>&1 && echo docker compose || echo docker-compose)
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-on-cpu demo-on-gpu test test-slow lint format chaos bench up down monitoring test-containers test-clusters test-versions test-gpu gpu-kit

# ONNX Runtime's two builds cannot share an environment, and it has none on PyPI for other makers' cards.
HAS_NVIDIA = $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
demo:
	@$(MAKE) --no-print-directory $(if $(filter-out 0,$(HAS_NVIDIA)),demo-on-gpu,demo-on-cpu)

demo-on-cpu: .venv/.embed
	$(call demo,$(BIN),--requires gpus=0)

demo-on-gpu: .venv-gpu/.installed
	$(call demo,.venv-gpu/bin)

define demo
	$(1)/python demo/make_shards.py
	$(1)/python producers/publish.py producers/embed_chunks.toml $(2)
	$(1)/python consumers/consume.py producers/embed_chunks.toml $(2)
	$(1)/python demo/search.py
endef

.venv-gpu/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --constraint constraints.txt --editable '.[embed-gpu]'
	@touch $@

test: .venv/.dev
	$(BIN)/pytest -n 4 --dist worksteal -m 'not slow' $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -n 4 --dist worksteal -m slow $(ARGS)

# Of the examples, only those that need torch run here, since the main environment lacks it.
TESTS_BUT_EXAMPLES := $(filter-out tests/examples/,$(wildcard tests/*/ tests/test_*.py))
EXAMPLES_ON_newest := tests/examples/test_classify_images.py tests/examples/test_transcribe.py \
  tests/examples/test_label_documents.py
test-versions: test-on-oldest test-on-newest
test-on-%: build/%/floors.txt
	build/$*/bin/pytest -n 4 --dist worksteal -m 'not slow and (every_version or not commands)' \
	  $(TESTS_BUT_EXAMPLES) $(EXAMPLES_ON_$*) $(ARGS)

.PRECIOUS: build/%/floors.txt
build/%/floors.txt: pyproject.toml | .venv/.dev
	$(BIN)/python .ci/environment.py $* build/$* || { rm -f $@; exit 1; }

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.chaos --queue redis --schedules 100)
	$(if $(ARGS),,$(BIN)/python -m tests.chaos --shared --schedules 100 --lanes 3)
	$(if $(ARGS),,$(BIN)/python -m tests.chaos --pipelines --schedules 30 --lanes 2)
	$(if $(ARGS),,$(BIN)/python -m tests.chaos --pools --schedules 30 --lanes 2)

bench: .venv-bench/.installed .venv-edits/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

# Apart, and unpinned, since Daft needs an older pyarrow. The results record the versions.
.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[bench]'
	@touch $@

# The peers of the `edits` case. With DataChain in the `bench` extra, pip backtracks for many minutes.
.venv-edits/.installed:
	$(PYTHON) -m venv .venv-edits
	.venv-edits/bin/pip install --quiet datasets \
	  'cocoindex>=1.0.26; python_version >= "3.11"' 'datachain>=0.62; python_version >= "3.11"'
	@touch $@

up: .venv/.embed
	@$(COMPOSE) version --short 2>/dev/null | grep -qv '^v\?1\.' || \
	  { echo 'Docker Compose 2 or later is needed: install it, or name it with COMPOSE=.' >&2; exit 2; }
	$(BIN)/shardfleet services configure $(ARGS)
	$(COMPOSE) build consumer
	$(COMPOSE) up --detach --wait $(SERVICES)
	@$(COMPOSE) ps --format 'table {{.Service}}\t{{.Status}}\t{{.Ports}}'

down:
	$(COMPOSE) down $(ARGS)

monitoring: .venv/.dev
	$(BIN)/python -m monitoring.generate $(ARGS)

test-containers: .venv/.dev
	TEST_CONTAINERS=1 $(BIN)/pytest tests/containers/test_stack.py tests/containers/test_starters.py $(ARGS)

test-clusters: .venv/.dev
	TEST_CLUSTERS=1 $(BIN)/pytest -n 2 --dist worksteal tests/clusters $(ARGS)

# For a GPU machine with no network, run `make gpu-kit` elsewhere, on the same Python, and carry build/gpu-kit.
gpu-kit:
	$(PYTHON) -m pip wheel --quiet --wheel-dir build/gpu-kit . pytest pytest-timeout numpy torch

test-gpu:
	@$(if $(wildcard build/gpu-kit),,$(MAKE) gpu-kit)
	$(PYTHON) -m venv --clear build/gpu-venv
	build/gpu-venv/bin/pip install --quiet --no-index build/gpu-kit/*.whl
	TEST_GPU=1 PYTHONPATH=$(CURDIR)/src build/gpu-venv/bin/pytest --noconftest -s tests/gpu $(ARGS)

# One stamp per extra.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
