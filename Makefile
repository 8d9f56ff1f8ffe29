OUTSIDE := examples/outside-provider tests/fuzz tests/ibverbs-witness tests/sys-client
PYTHON := tests/api/check.py benches/compare
SCRIPTS := .ci/run benches/pause benches/rails scripts/* tests/c/device-host tests/mpi/cut-rails tests/mpi/open-to-all tests/mpi/two-namespaces tests/verbs/checkpoints tests/verbs/clients tests/verbs/rails

.PHONY: all built install uninstall deb bench test test-full prerequisites lint

all:
	@command -v cargo >/dev/null || { echo "make: needs cargo; https://rustup.rs installs Rust" >&2; exit 1; }
	cargo build --release --locked

# A build under sudo would leave root's files in the checkout, and root seldom has cargo.
IS_BUILT := $(wildcard $(or $(CARGO_TARGET_DIR),target)/release/libfabric.so)
built: $(if $(or $(BUILD),$(SUDO_USER)),,$(if $(IS_BUILT),$(if $(shell command -v cargo),all),all))

# scripts/install explains PREFIX, DESTDIR, BUILD, HEADERS and SHADOW.
install: built
	@scripts/install add

uninstall:
	@scripts/install remove

deb: built
	@scripts/deb $(or $(OUT),target/debian)

# ROWS picks rows by a regular expression, and PLOT names an SVG file. It needs micromamba and libfabric-dev.
bench: all
	cargo build --release --locked --example pages
	@benches/compare/compare.py $(or $(CARGO_TARGET_DIR),target)/release/libfabric.so '$(ROWS)' $(if $(PLOT),--plot '$(PLOT)')

test: lint
	RFABRIC_TEST_PROFILE=quick cargo test --workspace --no-fail-fast

# Gives other programs the release build, runs the slow outside suites whole, and judges upstream libfabric.
test-full: lint
	cargo test --workspace --no-fail-fast
	cargo test --workspace --tests --no-fail-fast -- --ignored --skip agrees_with_the_headers_given

lint: prerequisites
	cargo fmt --all --check
	for crate in $(OUTSIDE); do cargo fmt --check --manifest-path $$crate/Cargo.toml || exit; done
	cargo clippy --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS=-Dwarnings cargo doc --workspace --no-deps --quiet
	tests/api/check.py $(or $(CARGO_TARGET_DIR),target)/doc
	shellcheck $(SCRIPTS)
	flake8 --max-line-length 130 $(PYTHON)
	mypy --strict --cache-dir target/mypy $(PYTHON)

prerequisites:
	scripts/prerequisites
