PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint docs bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[deepspeed,mlflow,wandb,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/raytrain train jobs/quickstart.yaml

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/job_reference.py

bench: $(INSTALLED)
	$(if $(DATA),,$(error name the folder of data sets, as in: make bench DATA=../data))
	$(BIN)/python -m benchmarks.training_speed $(DATA)
	$(BIN)/python -m benchmarks.overhead $(DATA)
	$(BIN)/python -m benchmarks.predict_speed $(DATA)
	$(BIN)/python -m benchmarks.quality $(DATA)
