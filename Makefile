PYTHON ?= python3
VENV = .venv/bin
VENV39 = .venv39/bin
DIST ?= dist
# Tests of real processes and pools mostly wait, so these many run side by side even on two cores.
NODE_WORKERS ?= 4
POOL_WORKERS ?= 6
UNIT = -m pytest -q -n 2 -m "not reports and not node and not pool and not platform"
REPORTS = -m pytest -q -n 2 -m reports
NODE = -m pytest -q -n $(NODE_WORKERS) -m "node and not pool and not platform"
# Without its cache of bytecode, pytest spends ten seconds of each start compiling.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help packages check test test-platforms demo bench lint unit unit39 images clean

help:
	@echo "make packages  two debs, two rpms and the pilots' bundle, in dist/ (Debian; root the first time)"
	@echo "make check  lint, types, import rules and the unit tests (no root, under a minute)"
	@echo "make test   all that, then real processes and real pools (root, 7 GB of disk, about 30 minutes)"
	@echo "make test-platforms  the slow tests of packages, pilots and Windows (root)"
	@echo "make demo   jobs on a real pool with simulated GPUs, beside the stock monitor (root, 2 GB)"
	@echo "make bench  footprint, store, report and archive benchmarks (root, about 40 minutes)"
	@echo "make lint   ruff, mypy and the import rules alone"
	@echo "make clean  remove the virtual environments and the tests' cache"

packages:
	@tests/set_up.sh packages $(PYTHON)
	@.venv-packages/bin/python packaging/make_packages.py "$(DIST)"

check:
	@tests/set_up.sh check $(PYTHON)
	@$(MAKE) --no-print-directory lint unit

# The images are built beside the tests that don't measure time. Pools run the newest Pythons, so the node
# tier runs on the oldest. The cloud clients' newest releases need a newer one.
test:
	@tests/set_up.sh test $(PYTHON)
	@$(MAKE) --no-print-directory --jobs 2 images lint unit unit39
	$(VENV)/python $(REPORTS)
	$(VENV39)/python $(REPORTS)
	$(VENV39)/python $(NODE)
	$(VENV)/python $(NODE) tests/node/exporters/test_gcp.py tests/node/exporters/test_otlp.py
	$(VENV)/python -m pytest -q -n $(POOL_WORKERS) -m "pool and not platform" --durations 10

test-platforms:
	@tests/set_up.sh test $(PYTHON)
	$(VENV)/python -m pytest -q -n 3 -m platform --durations 5

demo:
	@tests/set_up.sh demo $(PYTHON)
	@$(VENV)/python -m tests.demo

bench:
	@tests/set_up.sh demo $(PYTHON)
	@failed=0; for part in monitor churn startd archiving store history archive sweep leases pool; do $(VENV)/python -m tests.bench.$$part || failed=1; done; exit $$failed

lint:
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy
	$(VENV)/lint-imports --no-logo

unit:
	$(VENV)/python $(UNIT)

unit39:
	$(VENV39)/python $(UNIT)

images:
	$(VENV)/python -m tests.support.images

clean:
	rm -rf .venv .venv39 .venv-packages build *.egg-info "$${TEST_CACHE:-/var/tmp/condor_gpu_monitor-tests-$$(id -u)}"
