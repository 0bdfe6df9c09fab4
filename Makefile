# Outside programs (etcd, kube-apiserver, helm, ...) are fetched on first use: see docs/contributing.md.

# Scenarios mostly wait, so more of them run at once than there are cores.
export RUST_TEST_THREADS ?= 8

TARGET := $(or $(CARGO_TARGET_DIR),target)
DEV := $(TARGET)/debug/decant-dev
tool = "$$($(DEV) tools $(1))"

# The simulation switches on the fault points of whatever is built together with it.
PRODUCT := --workspace --exclude decant-tests --exclude decant-sim

.PHONY: build debug demo sandbox test test-nodes conformance released test-upgrade lint generate image bench soak

# The four programs, in target/release/.
build:
	cargo build --locked --release $(PRODUCT)

debug:
	cargo build --locked --workspace

demo: debug
	@$(DEV) demo --svg $(TARGET)/demo.svg

sandbox: debug
	@$(DEV) sandbox

# `make test ONLY=words` runs the tests whose names hold those words.
test: debug
	@$(DEV) tools >/dev/null
	cargo test --locked --workspace --no-fail-fast -- $(ONLY)

# Real kubelets, in namespaces of their own. The tests run as root, one at a time, in one cluster.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
test-nodes:
	tests/nodes/static.sh
	cargo build --locked --workspace
	cargo test --locked --workspace --test nodes \
		--config 'target."cfg(unix)".runner="$(SUDO) $(abspath $(DEV)) isolate"' -- --test-threads 1 $(ONLY)

# `make conformance UPSTREAM=DIR` runs scenarios against the real KubeVirt, CAPK and Cluster API in DIR.
conformance: debug
	@$(DEV) tools >/dev/null
	tests/conformance.sh "$(UPSTREAM)" $(ONLY)

# The four programs of the last release, from this repository's history, in target/released/.
released:
	tests/released.sh

test-upgrade: debug released
	@$(DEV) upgrade

lint: debug
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(call tool,actionlint) -shellcheck=$(call tool,shellcheck)
	$(call tool,buf) lint proto
	$(call tool,buf) breaking proto --against proto/released.binpb
	git grep -lE '^#!.*[/ ](ba)?sh$$' -- ':!*.rs' ':!*.md' | xargs $(call tool,shellcheck)

generate: debug
	$(TARGET)/debug/decant-decider crds deploy/crds
	deploy/copy.sh
	HELM=$(call tool,helm) deploy/render.sh

# `make image IMAGE=REGISTRY/decant` builds, pushes and pins the image.
image:
	deploy/image/publish.sh $(IMAGE)

# `make bench ONLY=queue` runs one benchmark.
bench: released
	cargo build --locked --release --workspace --exclude decant-sim
	@$(TARGET)/release/decant-dev bench $(ONLY)

soak:
	cargo run --locked --release -p decant-sim -- --runs 1000000
