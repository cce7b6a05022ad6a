PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OLDEST := .venv-oldest
EXTRAS := .[deepspeed,mlflow,onnx,serve,wandb,dev]
# Whole files are handed out, in the order that tests/conftest.py gives them.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(IN_PARALLEL)

.PHONY: install tools minio chromium iproute2 peers demo test test-oldest gpu-check quick lint docs bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '$(EXTRAS)'
	touch $@

demo: $(INSTALLED)
	$(BIN)/raytrain train jobs/quickstart.yaml

# What the S3, browser, host and parity tests need. Unlike the tests, installing it takes the network.
tools: minio chromium iproute2 peers

# Outside the environment, where SciPy would slow every import of transformers.
peers: .peers/.installed

.peers/.installed: constraints.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --constraint constraints.txt --target .peers \
		sentence-transformers scikit-learn scipy joblib narwhals threadpoolctl
	touch $@

minio:
	@if command -v minio >/dev/null || [ -x .tools/bin/minio ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --channel conda-forge minio-server; \
	else echo "Installing MinIO takes micromamba. The S3 tests will be skipped."; fi

chromium:
	@if [ -n "$$CHROMIUM" ] || command -v chromium >/dev/null || command -v google-chrome >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null; \
	else echo "Installing Chromium takes apt and root. The browser tests will be skipped."; fi

iproute2:
	@if command -v ip >/dev/null || [ -x /usr/sbin/ip ]; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --no-install-recommends iproute2 procps >/dev/null; \
	else echo "Installing iproute2 takes apt and root. The tests on separate hosts will be skipped."; fi

test: $(INSTALLED)
	@$(MAKE) --keep-going --no-print-directory tools || echo "The tests that need what is missing will be skipped."
	@# Hundreds of the tests' processes import these, and PYTHONDONTWRITEBYTECODE would have each compile them anew.
	$(BIN)/python -m compileall -q raytrain tests
	$(PYTEST)

# The suite on the oldest Ray, torch and transformers that pyproject.toml allows, in an environment of its own.
test-oldest: $(OLDEST)/.installed
	@$(MAKE) --keep-going --no-print-directory tools || echo "The tests that need what is missing will be skipped."
	$(OLDEST)/bin/pytest $(IN_PARALLEL)

$(OLDEST)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(OLDEST)
	grep -Ev '^(ray|torch|transformers|tokenizers|huggingface_hub)==' constraints.txt >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable '$(EXTRAS)' \
		ray==2.58.0 torch==2.11.0 transformers==5.17.0
	touch $@

# It installs nothing, so that it runs with a GPU machine's own Python, and without a network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

quick: $(INSTALLED)
	$(PYTEST) -m "not ray and not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/job_reference.py

bench: $(INSTALLED) peers
	$(if $(DATA),,$(error name the folder of data sets, as in: make bench DATA=../data))
	$(BIN)/python -m benchmarks.whole_command $(DATA)
	$(BIN)/python -m benchmarks.against_release $(DATA)
	$(BIN)/python -m benchmarks.training_speed $(DATA)
	$(BIN)/python -m benchmarks.busy_machine $(DATA)
	$(BIN)/python -m benchmarks.onnx_speed $(DATA)
	PYTHONPATH=.peers $(BIN)/python -m benchmarks.pair_speed $(DATA)
	$(BIN)/python -m benchmarks.causal_lm $(DATA)
	$(BIN)/python -m benchmarks.predict_speed $(DATA)
	$(BIN)/python -m benchmarks.serve_speed $(DATA)
	$(BIN)/python -m benchmarks.overhead $(DATA)
