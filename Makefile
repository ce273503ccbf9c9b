# Every target sets up .venv first, from the pinned versions in constraints.txt.

PYTHON ?= python3
# The install compiles nothing. Without Python's own cache, every process would compile torch and Ray anew.
unexport PYTHONDONTWRITEBYTECODE
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
WITH_TOOLS := $(VENV)/.with-tools
# The rehearsal runs on the CUDA build of the pinned torch, or of the version that TORCH names.
PINNED_TORCH := $(shell sed -n 's/^torch==//p' constraints.txt)
TORCH ?= $(PINNED_TORCH)
export REHEARSAL_VENV := .venv-cuda$(if $(filter $(PINNED_TORCH),$(TORCH)),,-$(TORCH))
WITH_CUDA := $(REHEARSAL_VENV)/.installed
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable

# Files, folders, globs or c4. The default is prose from the docstrings of the installed libraries.
CORPUS ?=
# Labelled examples to fine-tune on. The default is those docstrings, with their first lines as summaries.
DATASET ?=
OUT ?= runs/quickstart$(if $(CORPUS)$(DATASET)$(STEPS),-$(firstword $(shell printf %s '$(CORPUS) $(DATASET) $(STEPS)' | cksum)))
# Two ranks, unless there is exactly one GPU for them to share.
PROCESSES ?= $(if $(filter 1,$(shell $(BIN)/python -c 'import torch; print(torch.cuda.device_count())')),1,2)

# For the benchmarks that need real text; docs/reference/performance.md says what the folder holds.
DATA ?= $(GAPSUM_REAL_DATA)
BENCH := runs/benchmark
# Processes that run tests side by side.
WORKERS ?= 2
# For `make test-cluster`: an expression for pytest's -k.
ONLY ?=

.PHONY: quickstart install test test-cluster rehearse test-rehearsal gpu-check lint docs benchmark constraints

QUICKSTART = --out $(OUT) --set processes=$(PROCESSES)
QUICKSTART += $(if $(CORPUS),--set 'corpus=$(shell printf %s '$(strip $(CORPUS))' | tr ' ' ,)')
QUICKSTART += $(if $(filter c4 c4-realnewslike,$(CORPUS)),--set max_files=1)
QUICKSTART += $(if $(DATASET),--set 'dataset=$(DATASET)') $(if $(STEPS),--set steps=$(STEPS))

quickstart: $(INSTALLED)
	$(BIN)/gapsum run quickstart $(strip $(QUICKSTART))

install: $(INSTALLED)

test: $(WITH_TOOLS)
	OMP_NUM_THREADS=1 $(BIN)/python -P -m pytest --numprocesses $(WORKERS) --dist loadfile

test-cluster: $(WITH_TOOLS)
	$(BIN)/python -P -m pytest -m cluster $(if $(ONLY),-k '$(ONLY)')

rehearse: $(WITH_TOOLS) $(WITH_CUDA)
	@PYTHONPATH=.:tests/rehearsal:tests/support $(BIN)/python -P tests/rehearsal/$(if $(COMPUTE),computing,rehearse).py \
		$(if $(RANKS),--ranks $(RANKS)) \
		$(if $(STEPS),--steps $(STEPS)) $(if $(SHARDS),--shards '$(SHARDS)') $(if $(AGAINST),--against $(AGAINST)) \
		$(if $(JSON),--json) $(FLAGS)

test-rehearsal: $(WITH_TOOLS) $(WITH_CUDA)
	PYTHONPATH=. $(BIN)/python -P -m pytest --numprocesses $(WORKERS) -m rehearsal tests/rehearsal

# Without a .venv it first tries $(PYTHON) as it is, since a GPU machine may have its libraries and no internet.
gpu-check: $(if $(NULL_GPU),$(WITH_TOOLS) $(WITH_CUDA))
	@test ! -e $(VENV) && $(PYTHON) -c 'import importlib.util, pytest; assert importlib.util.find_spec("deepspeed")' 2>/dev/null \
		|| $(MAKE) --silent $(WITH_TOOLS)
	@PYTHONPATH=.:tests/gpu_check$${PYTHONPATH:+:$$PYTHONPATH} $$(test -e $(VENV) && echo $(BIN)/python || echo $(PYTHON)) \
		$(if $(NULL_GPU),tests/rehearsal/runtime.py) tests/gpu_check/check.py \
		$(if $(SHARDS),--shards '$(SHARDS)') $(if $(PRESET),--preset $(PRESET)) \
		$(if $(MINUTES),--minutes $(MINUTES)) $(if $(REPORT),--out '$(REPORT)')

lint: $(WITH_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/reference/flags.md. A test fails when that is stale.
docs: $(INSTALLED)
	$(BIN)/python -P tests/support/flag_reference.py

benchmark: $(WITH_TOOLS)
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.seek
	$(BIN)/python -m benchmarks.start_up
ifeq ($(DATA),)
	@echo 'The other tables need real text: make benchmark DATA=FOLDER. See docs/reference/performance.md.'
else
	$(BIN)/gapsum tokenizer train $(DATA)/unlabelled --out $(BENCH)/tokenizer >&2
	$(BIN)/gapsum shard $(DATA)/unlabelled --tokenizer $(BENCH)/tokenizer --out $(BENCH)/shards >&2
	$(BIN)/python -m benchmarks.sharding $(DATA)/unlabelled --tokenizer $(BENCH)/tokenizer
	$(BIN)/python -m benchmarks.selection $(DATA)/unlabelled --documents 200
	$(BIN)/python -m benchmarks.loader $(BENCH)/shards
	$(BIN)/python -m benchmarks.memory $(BENCH)/shards
	$(BIN)/python -m benchmarks.decoding google-t5/t5-small $(DATA)/cnndm/test.jsonl.gz --documents 16 --exports
	$(BIN)/python -m benchmarks.serving google-t5/t5-small $(DATA)/aeslc/test.jsonl.gz --input-tokens 72 --target-tokens 24
	$(BIN)/python -m benchmarks.training --model google-t5/t5-small --only 'grouped|gapsum'
	$(PIP_INSTALL) '.[benchmark]'
	$(BIN)/python -m benchmarks.decoder_training $(DATA)/aeslc/train.jsonl.gz
	$(BIN)/python -m benchmarks.long_inputs
	$(BIN)/python -m benchmarks.sweep_cell aeslc=$(DATA)/aeslc
	$(BIN)/python -m benchmarks.rouge $(DATA)/xsum/test.jsonl.gz:1 $(DATA)/aeslc/test.jsonl.gz:1 \
		$(DATA)/cnndm/validation.jsonl.gz:3
endif

# Compiling every installed module would take longer than installing it.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gapsum needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) .
	touch $@

$(WITH_TOOLS): $(INSTALLED)
	$(PIP_INSTALL) '.[crawl,export,lora,openai,serve,s3,wandb,mlflow,dev]'
	touch $@

# Only torch's CUDA build, 5 GB. The rehearsal takes all other libraries from .venv. With ==, pip could take a CPU build.
$(WITH_CUDA): constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch===$(TORCH)
	touch $@

# Pins what .venv holds. The CUDA libraries are left to torch, whose build decides them.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia|triton|cuda)' > constraints.txt
