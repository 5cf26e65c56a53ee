#!/usr/bin/env bash
# Usage: run.sh LIBFUZZER_OPTION... Runs each fuzzer, or those in $TARGETS. What they learn is kept
# in build/fuzz/corpus, and what they find is written to build/fuzz.
set -euo pipefail

fuzz() {
  local target=$1 log=build/fuzz/$1.log
  shift
  mkdir -p "build/fuzz/corpus/$target"
  if ! "build/sanitize/fuzz/fuzz_$target" -max_len=16384 -timeout=60 -malloc_limit_mb=512 \
    -artifact_prefix="build/fuzz/$target-" "$@" "build/fuzz/corpus/$target" "build/fuzz/seeds/$target" 2>"$log"; then
    tail -n 60 "$log"
    return 1
  fi
  echo "$target: $(tail -n 1 "$log")"
}
export -f fuzz
printf '%s\n' ${TARGETS:-archive convert legacy numpy pickle safetensors salvage sharded store zip} |
  xargs -P "$(nproc)" -I{} bash -c 'fuzz "$@"' _ {} "$@"
