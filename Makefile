PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
READY := .venv/.synced

.PHONY: setup demo test verify fix protos stubs bench chaos soak eval

setup: $(READY)

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

$(READY): pyproject.toml uv.lock .python-version | $(UV)
	$(UV) sync --quiet --locked --all-extras --all-groups
	touch $@

demo: $(READY)
	@$(BIN)/reach demo $(if $(filter-out 0,$(ETCD)),--etcd-program "$$($(BIN)/python -m tools.programs etcd)")

# The tests start hundreds of processes, which may not be allowed to write bytecode themselves.
test: $(READY)
	$(BIN)/python -m compileall -q agents chaos cli libs sdk/python services tools
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

verify: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	for release in tests/robustness/golden/*/protos.binpb; do \
		$(BIN)/buf breaking --exclude-imports --against $$release || exit; done
	$(BIN)/buf format --diff --exit-code
	$(BIN)/python -m tools.stubs --check

fix: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/buf format --write

protos: $(READY)
	$(BIN)/python -m tools.stubs

stubs: $(READY)
	$(BIN)/python -m tools.examples $(ONLY)

eval: $(READY)
	$(BIN)/python -m tools.search_eval "$(or $(DATA),$(error set DATA to a folder of sets; see docs/search.md))" $(ARGS)

bench: $(READY)
	$(BIN)/python -m bench $(ARGS)

chaos: $(READY)
	$(BIN)/python -m chaos faults $(ARGS)
	$(BIN)/python -m chaos scenarios
	$(BIN)/pytest -q -m slow tests/robustness

soak: $(READY)
	$(BIN)/python -m chaos soak $(ARGS)
