#!/bin/sh
# Installs rlkit into .venv, on the Python release that .python-version names.
# Usage: ./install.sh [EXTRAS], as in ./install.sh cuda,walker
set -eu
cd "$(dirname "$0")"
project_directory=$PWD

# uv finds or downloads that interpreter, so any Python with pip can run this script.
PATH="$PATH:$project_directory/.uv/bin"
if ! uv --version >/dev/null 2>&1; then
  # Inside the project, pyenv's python3 fails unless pyenv has that release.
  (cd .. && python3 -m pip install --quiet --target "$project_directory/.uv" uv)
  PATH="$project_directory/.uv/bin:$PATH"
fi

uv venv --quiet --seed --allow-existing .venv
uv pip install --quiet --compile-bytecode --python .venv --editable ".${1:+[$1]}"
