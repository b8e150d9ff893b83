PYTHON ?= python3
BIN = .venv/bin

# The tests start thousands of processes, which should not each compile the source.
unexport PYTHONDONTWRITEBYTECODE

# Tests mostly wait for processes, so more of them run at once than there are cores.
PARALLEL = -n 6 --dist loadgroup
SLOW = not (quick or stand_in or chaos or packaging or docs)
# ARGS may select no test in one part of a target, which pytest reports with exit code 5.
SELECTION = $(ARGS) $(if $(filter test-all test-slow,$(MAKECMDGOALS)),$(if $(ARGS),|| [ $$? = 5 ]))

.PHONY: demo test test-slow stand-ins elasticmq test-all test-python3.14 chaos chaos-million packaging docs test-docs lint bench
# Each test target keeps the cores busy by itself.
.NOTPARALLEL:

demo: .venv/plain
	$(BIN)/postroad demo

# The unit tests, the whole contract on SQLite, and the smoke tests on PostgreSQL, RabbitMQ and Redis.
test: .venv/dev lint
	$(BIN)/pytest $(PARALLEL) -m quick $(SELECTION)

# The rest of the contract on those, and all of it on Kafka. The heavy tests run apart, because
# they and their neighbours would slow each other down until deadlines passed.
test-slow: .venv/dev
	$(BIN)/pytest $(PARALLEL) -m '$(SLOW) and not heavy' $(SELECTION)
	$(BIN)/pytest -n 2 --dist loadgroup -m '$(SLOW) and heavy' $(SELECTION)

stand-ins: .venv/dev
	$(BIN)/pytest -n 5 -m 'stand_in and not (chaos or packaging)' $(SELECTION)

# The contract's tests of tasks, on a second imitation of SQS.
elasticmq: .venv/dev
	POSTROAD_TEST_SQS=elasticmq $(BIN)/pytest -n 2 -p tests.support.sqs_elasticmq tests/contract -k sqs $(ARGS)

test-all: test test-slow stand-ins

test-python3.14: .venv-3.14/dev
	.venv-3.14/bin/pytest $(PARALLEL) -m 'quick and not real_server' $(ARGS)

chaos: .venv/dev
	$(BIN)/pytest -m 'chaos and not million' $(ARGS)

# About an hour for each broker. ARGS="-k redis" chooses one.
chaos-million: .venv/dev
	$(BIN)/pytest -m million -s $(ARGS)

packaging: .venv/dev
	$(BIN)/pytest -m packaging $(ARGS)

# The manual as a site, in site/. `.venv/bin/mkdocs serve` shows it in a browser.
docs: .venv/docs
	$(BIN)/mkdocs build

test-docs: .venv/dev docs
	$(BIN)/pytest -m docs tests/docs $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev .venv-peers/peers
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Postroad needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/plain: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[all]' --requirement requirements-dev.txt
	touch $@

.venv/docs: requirements-docs.txt | $(BIN)/python
	$(BIN)/pip install --quiet --requirement $<
	touch $@

# The interpreter comes from conda-forge, as the tests' servers do.
.venv-3.14/dev: .venv/dev
	"$$($(BIN)/python -m tests.support.conda python '3.14.*')/python" -m venv --clear .venv-3.14
	.venv-3.14/bin/pip install --quiet --editable '.[all]' --requirement requirements-dev.txt
	touch $@

.venv-peers/peers: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
