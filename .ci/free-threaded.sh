#!/usr/bin/env bash
# Runs the tests of threads without the GIL. Unless python3.14t is on the PATH, micromamba gets it.
set -euo pipefail

if ! python=$(command -v python3.14t); then
    prefix=$PWD/${VENV:-.venv}-python3.14t
    python=$prefix/bin/python
    [[ -x $python ]] || micromamba create --quiet --yes --prefix "$prefix" \
        --channel conda-forge python-freethreading=3.14
fi
make test-threads FREE_PYTHON="$python"
