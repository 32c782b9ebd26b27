# `make demo` and `make test` install what they need below this folder: see CONTRIBUTING.md.
PYTHON ?= python3
UV := .tools/uv/bin/uv
# Every environment takes the same torch, which uv downloads once and links into each.
INSTALL := $(UV) pip install --quiet --constraint tests/envs/constraints.txt
BIN := .venv/bin
# One worker for each core, up to four: each may start a model server.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
# Environments beside .venv, one for each tests/envs/NAME.txt. Only benchmarks need `peers`.
ENVS := $(filter-out constraints main peers %.no-deps,$(basename $(notdir $(wildcard tests/envs/*.txt))))
# Servers for the tests. Without Go or micromamba, the tests that need one skip and say so.
SERVERS := $(if $(shell command -v go),.tools/jaeger) $(if $(shell command -v micromamba),.tools/conda/.ready)
# Without cached bytecode, each subprocess of the tests spends most of its time compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint setup clean
.SECONDEXPANSION:

demo: .venv/.demo
	$(BIN)/sgl-otel demo

quick: lint
	$(PYTEST) -m 'not slow' $(ARGS)

test: lint setup
	$(PYTEST) $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: .venv/.ready $(ENVS:%=.venvs/%/.ready) $(SERVERS)

clean:
	rm -rf .venv .venvs .tools

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/.demo: pyproject.toml tests/envs/constraints.txt | $(UV)
	@echo "Installing sgl-otel[all] into .venv (torch is a large download)"
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(INSTALL) --python .venv --editable '.[all]'
	touch $@

.venv/.ready: .venv/.demo tests/envs/main.txt tests/envs/main.no-deps.txt
	$(INSTALL) --python .venv --editable '.[dev]' --requirement tests/envs/main.txt
	$(INSTALL) --python .venv --no-deps --requirement tests/envs/main.no-deps.txt
	touch $@

.venvs/%/.ready: pyproject.toml $$(wildcard tests/envs/$$*.*txt tests/envs/$$*.site/*.*) | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL) --python $(@D) --editable . --requirement tests/envs/$*.txt
	$(if $(wildcard tests/envs/$*.no-deps.txt),$(INSTALL) --python $(@D) --no-deps --requirement tests/envs/$*.no-deps.txt)
	$(if $(wildcard tests/envs/$*.site),cp tests/envs/$*.site/*.* $(@D)/lib/python*/site-packages/)
	touch $@

# Jaeger 2.12 is published under the Go module's version 1.75.
.tools/jaeger:
	rm -rf .tools/jaeger-build && mkdir -p .tools/jaeger-build
	cd .tools/jaeger-build && go mod init jaeger-build \
	  && go get -tool github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0 \
	  && go build -o ../jaeger github.com/jaegertracing/jaeger/cmd/jaeger

.tools/conda/.ready:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
	  docker-compose llama.cpp seaweedfs
	touch $@
