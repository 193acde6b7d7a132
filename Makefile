PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo site test test-slow test-browser test-manual test-state test-cluster test-kubernetes soak clouds faults stack quality lint bench accelerator-bundle lock schema

install: $(READY)

# The lock is applied as constraints, so what only the hdfs extra needs (and must compile) is left out.
$(READY): pyproject.toml requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint requirements.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/freshrank demo

TWO_AT_ONCE := -n 2 --dist loadfile --no-loadscope-reorder
OTHER_SUITES := quality or faults or stack or cluster or state or kubernetes or soak or browser or manual
test: lint
	$(BIN)/pytest -m "not (slow or $(OTHER_SUITES))" $(TWO_AT_ONCE) $(ARGS)

test-slow: $(READY) .venv-peers/.jax
	$(BIN)/pytest -m "slow and not ($(OTHER_SUITES))" $(TWO_AT_ONCE) $(ARGS)

test-browser: $(READY)
	$(BIN)/pytest tests/browser $(ARGS)

test-manual: $(READY)
	$(BIN)/pytest -m manual $(ARGS)

site: $(READY)
	$(BIN)/mkdocs build --strict

test-state: $(READY)
	$(BIN)/pytest -m "state and not faults"

test-cluster: .cluster/.ready
	tests/isolated $(BIN)/pytest -m "cluster and not faults and not clouds" -rP --show-capture=stdout $(ARGS)

DAYS := 18
soak: $(READY) .cluster/.servers
	FRESHRANK_TEST_SOAK_DAYS=$(DAYS) tests/isolated $(BIN)/pytest tests/soak -rP --show-capture=stdout $(ARGS)

# The servers that those tests start.
.cluster/.servers: tests/cluster/pom.xml
	test -x .cluster/conda/bin/weed || micromamba create --yes --quiet --prefix $(CURDIR)/.cluster/conda \
		--channel conda-forge postgresql=18 mysql-server=9 seaweedfs=4
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DexcludeTransitive -Dmdep.stripVersion \
		-DoutputDirectory=$(CURDIR)/.cluster/jars
	touch $@

# Airflow's HDFS provider comes without its Kerberos bindings, which need compiling.
.cluster/.ready: .cluster/.servers $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.txt --no-deps \
		apache-airflow-providers-apache-hdfs hdfs docopt
	touch $@

MARK := not faults
test-kubernetes: $(READY) .cluster/.servers .cluster/.kubernetes light-airflow
	tests/kubernetes/node $(BIN)/pytest tests/kubernetes -m "kubernetes and $(MARK)" -x -rP --show-capture=stdout $(ARGS)

.cluster/.kubernetes: | .cluster/.servers
	micromamba create --yes --quiet --prefix $(CURDIR)/.cluster/kubernetes --channel conda-forge \
		kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 kubernetes-helm etcd runc coredns
	touch $@

# The oldest Airflow that is supported, with each package as it was on that Airflow's release, when its constraints were made.
LIGHT := $(BIN)/uv pip install --quiet --python .cluster/airflow/bin/python --compile-bytecode --exclude-newer 2026-07-07
.cluster/airflow/alone.txt: | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .cluster/airflow
	$(LIGHT) apache-airflow==3.3.0 psycopg2-binary asyncpg
	$(BIN)/uv pip freeze --quiet --python .cluster/airflow/bin/python > $@

.PHONY: light-airflow
light-airflow: .cluster/airflow/alone.txt
	$(LIGHT) --constraint $< --reinstall-package freshrank-airflow './plugins[kubernetes,postgres]'

clouds: .cluster/.ready
	GOBIN=$(CURDIR)/.cluster/clouds go install github.com/fsouza/fake-gcs-server@v1.56.1
	npm install --silent --no-package-lock --prefix .cluster/clouds azurite@3.37.0
	tests/isolated $(BIN)/pytest -m clouds

faults: .cluster/.ready
	$(BIN)/pytest -m "faults and not cluster and not kubernetes" $(TWO_AT_ONCE)
	tests/isolated $(BIN)/pytest -m "faults and cluster"

stack: $(READY)
	$(BIN)/pytest -m stack -rP --show-capture=stdout

quality: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.txt catboost
	$(BIN)/pytest -m quality -rP --show-capture=stdout

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) .venv-peers/.torch
	PEER_PYTHON=.venv-peers/bin/python $(BIN)/python -m benchmarks $(ARGS)

# On the accelerator's machine, `python3 -m benchmarks.accelerator bench/accelerator` then runs it.
accelerator-bundle: $(READY)
	$(BIN)/python -m benchmarks.accelerator.prepare bench/accelerator

# Peers have an environment of their own, because TensorFlow and Keras import them if they can. CI leaves PyTorch out.
.venv-peers/.jax: | $(READY)
	$(PYTHON) -m venv .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers/bin/python 'jax>=0.10,<0.12'
	touch $@

.venv-peers/.torch: .venv-peers/.jax
	$(BIN)/uv pip install --quiet --python .venv-peers/bin/python torch==2.14.1 fbgemm-gpu-cpu==1.9.0 polars
	touch $@

lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.txt

schema: $(READY)
	$(BIN)/python -c 'from freshrank.spec.loading import json_schema; print(json_schema(), end="")' > docs/spec.schema.json

# The compose stack's passwords.
.env:
	umask 077; $(PYTHON) -c 'from secrets import token_urlsafe as new; \
		print(f"ADMIN_PASSWORD={new(12)}\nPOSTGRES_PASSWORD={new(24)}\nAIRFLOW_SECRET={new(64)}\nFERNET_KEY={new(32)}=")' > $@
