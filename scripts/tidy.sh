#!/usr/bin/env bash
# Runs clang-tidy on every C++ file that has changed, with its headers, since it last passed.
set -euo pipefail
cmake -S tests/cpp -B build/tidy -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
  -DTENSORKEEP_PYTHON=ON -DTENSORKEEP_COMMAND=ON -DFUZZ=ON -DPython_EXECUTABLE="$PWD/.venv/bin/python"

check() {
  local stamp=build/tidy/passed/$1
  local inputs
  inputs=$(c++ -std=c++20 -MM -MG -Iinclude -Isrc "$1" | tr -s ' \\' '\n' | grep -E 'pp$' | xargs cat .clang-tidy | cksum)
  [ "$(cat "$stamp" 2>/dev/null)" = "$inputs" ] && return
  # These are projects of their own, whose flags the build above does not have.
  local flags=()
  case $1 in
    bench/* | examples/* | tests/consumer/*)
      flags=(-- -std=c++20 -Iinclude -isystem "$TORCH" -isystem "$TORCH/torch/csrc/api/include") ;;
  esac
  clang-tidy --quiet -p build/tidy "$1" "${flags[@]}" 2> >(grep -v 'warnings\? generated' >&2) || return 1
  mkdir -p "$(dirname "$stamp")"
  echo "$inputs" >"$stamp"
}
TORCH=$(echo .venv/lib/python3*/site-packages/torch/include)
export TORCH
export -f check
find src cli python/bindings tests/cpp fuzz bench examples tests/consumer -name '*.cpp' | xargs -P "$(nproc)" -I{} bash -c 'check {}'
