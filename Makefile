VERSION := $(shell cat .python-version)
# The project's Python, whatever `python3` is: from the path, or else one that uv has installed.
PYTHON ?= $(shell python$(VERSION) -c "import sys; print(sys.executable)" 2>/dev/null \
	|| uv python find --system $(VERSION) 2>/dev/null)
# uv installs torch several times faster than pip. It reads no pip.conf, so pip does what it cannot.
INSTALL_ARGUMENTS = --quiet --constraint .venv/pins.txt --editable "$(PACKAGE)"
INSTALL = .venv/bin/uv pip install --python .venv $(COMPILE) $(INSTALL_ARGUMENTS) || .venv/bin/pip install $(INSTALL_ARGUMENTS)
COMPILE = $(if $(CI),,--compile-bytecode)

.PHONY: demo install install-train test lint

demo: install
	.venv/bin/snakemake --cores all
	@echo "Scores: results/slides.parquet   Report: results/report.html"

install: .venv/has-scoring
	@.venv/bin/python -m compileall -q countihc

install-train: .venv/has-train install

# In CI nothing is compiled ahead, so what the tests import has to be cached as it is first used.
# Torch's idle threads would spin on another worker's core. The third worker fills the waits for Slurm and the browser.
test: .venv/has-dev install
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive .venv/bin/pytest -n 3 --dist loadfile --no-loadscope-reorder --durations 10

lint: .venv/has-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy
	.venv/bin/snakefmt --check Snakefile workflow

.venv/python-$(VERSION):
	@test -n "$(PYTHON)" || { echo "CountIHC needs Python $(VERSION). Get it with:" \
		"pipx install uv && uv python install $(VERSION)" >&2; exit 1; }
	"$(PYTHON)" -m venv --clear .venv
	.venv/bin/pip install --quiet uv
	touch $@

.venv/has-scoring: PACKAGE = .
.venv/has-scoring: .venv/python-$(VERSION) pyproject.toml envs/countihc.yaml envs/tools.txt
	sed -n "s/^      - //p" envs/countihc.yaml | cat - envs/tools.txt > .venv/pins.txt
	$(INSTALL)
	touch $@

.venv/has-train: PACKAGE = .[train]
.venv/has-train: .venv/has-scoring
	$(INSTALL)
	touch $@

.venv/has-dev: PACKAGE = .[train,vsi,bcdata,dev]
.venv/has-dev: .venv/has-scoring
	$(INSTALL)
	touch $@
