name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: PostgreSQL ${{ matrix.major }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        major: [15, 16, 17, 18]
    env:
      MAJOR: ${{ matrix.major }}
      PG_CONFIG: /usr/lib/postgresql/${{ matrix.major }}/bin/pg_config
      CARGO_INCREMENTAL: 0
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade scenarios build an earlier release from the history.
          fetch-depth: 0

      - name: Install Rust
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component rustfmt,clippy
          rustup default "$version"

      - name: Install PostgreSQL
        run: |
          sudo apt-get update -qq
          sudo scripts/apt-install.sh postgresql-common
          sudo /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
          sudo scripts/apt-install.sh "postgresql-$MAJOR" "postgresql-server-dev-$MAJOR"

      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: pg${{ matrix.major }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}

      - run: make lint
      - run: make test UPGRADE=1
      - run: make test RELEASE=1 SERVER_ONLY=1
      - run: make test-package

      - if: matrix.major == 18
        run: make test-patroni
      - if: matrix.major == 18
        run: make test-debezium
      - if: matrix.major == 18
        run: make test-monitoring
      - if: matrix.major == 18
        run: scripts/lint-workflow.sh

      - uses: actions/upload-artifact@v4
        with:
          name: slotguard-pg${{ matrix.major }}
          path: dist/
