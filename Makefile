.PHONY: demo deb test test-full test-faults bench lint cuda cuda-check gpu-check nats-server python-tools

export PATH := $(PATH):$(CURDIR)/.tools/bin
PYTHON_TOOLS := .tools/python
NEWER_NATS := .tools/newer-nats
PARTS ?= /opt/sunward-test-parts
# An optional folder of real traces and their scoring scripts, for test-full. See docs/development.md.
TRACES ?=
PEERS := .tools/peers
# Arguments to pass to the benchmark. See docs/design/performance.md.
BENCH ?=
# An installed binary for gpu-check to test, instead of building one.
SUNWARD ?=

demo: nats-server
	cargo build --release --locked
	@$${CARGO_TARGET_DIR:-target}/release/sunward demo

deb:
	cargo build --release --locked
	scripts/build-deb.sh $${CARGO_TARGET_DIR:-target}/release/sunward sunward.deb

test: nats-server
	@$(MAKE) --no-print-directory python-tools || echo "*** nats-py and Playwright could not be installed, so their tests will be SKIPPED ***"
	cargo test --workspace --locked --no-fail-fast

test-full: export SUNWARD_TEST_HOST = 1
test-full: nats-server python-tools $(NEWER_NATS)/nats-server
	scripts/install-page-tools.sh
	scripts/install-test-parts.sh $(PARTS)
	SUNWARD_TEST_FULL=1 cargo test --workspace --locked --no-fail-fast
	SUNWARD_TEST_FULL=1 PATH="$(CURDIR)/$(NEWER_NATS):$$PATH" cargo test --workspace --locked --test end_to_end
	SUNWARD_TRACES="$(abspath $(TRACES))" PATH="$$PATH:$(PARTS)/aws/bin:$(PARTS)/bin" \
		cargo test --workspace --locked --test end_to_end -- --ignored

test-faults: export SUNWARD_BINARY = $(CURDIR)/target/release/sunward
test-faults:
	SUNWARD_CHAOS_SEEDS=10000 cargo test --release --locked -p sunward-simulator --test scenarios seven_promises
	scripts/plant-bugs.sh
	scripts/install-test-parts.sh $(PARTS)
	cargo build --release --locked
	SUNWARD_CHAOS_MINUTES=20 SUNWARD_LINK_MB=10000 SUNWARD_LINK_MBIT=200 PATH="$$PATH:$(PARTS)/bin" \
		cargo test --workspace --locked --test end_to_end rig:: -- --ignored
	SUNWARD_FAILOVERS=50 PATH="$$PATH:$(PARTS)/aws/bin:$(PARTS)/bin" \
		cargo test --release --workspace --locked --test end_to_end standby:: -- --ignored --nocapture

bench: nats-server
	scripts/install-peers.sh $(PEERS)
	cargo build --release --locked
	PATH="$$PATH:$(CURDIR)/$(PEERS)/nomad/bin:/usr/sbin:$(PARTS)/bin" $(PEERS)/python/bin/python -m bench $(BENCH)

lint: python-tools
	cargo fmt --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings
	$(PYTHON_TOOLS)/bin/ruff check
	$(PYTHON_TOOLS)/bin/ruff format --check --exclude '*.md'
	$(PYTHON_TOOLS)/bin/mypy
	$(PYTHON_TOOLS)/bin/python scripts/import_circles.py

# The CUDA build cannot start without an NVIDIA driver, so it goes in its own target folder, apart from the
# CPU build.
cuda:
	scripts/with-cuda.sh cargo build --release --locked --features cuda --bin sunward --example speed --target-dir target/cuda

cuda-check: cuda
	RAYON_NUM_THREADS=1 scripts/with-cuda.sh target/cuda/release/examples/speed

gpu-check: nats-server
	$(if $(SUNWARD),,cargo build --release --locked)
	@PATH="$$PATH:/usr/sbin" python3 scripts/gpu_check/check.py --sunward $(or $(SUNWARD),$${CARGO_TARGET_DIR:-target}/release/sunward)

nats-server:
	@scripts/install-nats-server.sh

python-tools: $(PYTHON_TOOLS)/installed

$(PYTHON_TOOLS)/installed: scripts/python-tools.txt
	python3 -m venv $(PYTHON_TOOLS)
	$(PYTHON_TOOLS)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

$(NEWER_NATS)/nats-server:
	scripts/unpack-newer-nats-server.sh $(NEWER_NATS)
