#!/usr/bin/env bash
# Checks the GitHub Actions workflows with actionlint. Unless that is on the PATH, it is fetched from
# conda-forge for this run alone.

# shellcheck source=scripts/programs.sh
. "$(dirname "$0")/programs.sh"

make_scratch
need_program actionlint actionlint
cd "$root"
actionlint .github/workflows/*.yml
say "the workflows pass actionlint"
