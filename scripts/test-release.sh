#!/usr/bin/env bash
# Installs tensorkeep outside the checkout in each way that a user can, and runs it there. The
# install from git takes the last commit. Usage: test-release.sh [CHECK...]
set -euo pipefail
. scripts/conda.sh

root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pip=(-m pip --disable-pip-version-check --quiet install --root-user-action=ignore)

# Usage: smoke PYTHON_COMMAND...
smoke() {
  (cd "$(mktemp -d -p "$scratch")" && "$@" "$root/tests/release/smoke.py" "$root/tests/fixtures/dcp-v1")
}

# Usage: install_and_run NAME PIP_ARGUMENT... In an environment of its own, which has no torch.
install_and_run() {
  "${base_python:-.venv/bin/python}" -m venv "$scratch/$1"
  (cd "$scratch" && "$1/bin/python" "${pip[@]}" "${@:2}")
  smoke "$scratch/$1/bin/python"
}

check_wheels() {
  local version base_python outside
  for version in 3.11 3.12 3.13 3.14; do
    conda_environment ".venv-python$version" "python=$version" pip
    base_python=.venv-python$version/bin/python
    install_and_run "$version" --no-index --find-links "$root/dist" tensorkeep
    "$base_python" "${pip[@]}" --no-index --find-links dist --target "$scratch/$version/target" tensorkeep
    outside=$(ldd "$scratch/$version"/{bin/tensorkeep,target/bin/tensorkeep,lib/python3.??/site-packages/tensorkeep/_core*.so} |
      grep -E 'lib(hwy|isal|xxhash|z|zstd|fmt)\.' | grep -v "=> $scratch" || true)
    [ -z "$outside" ] || { echo "The wheel needs $outside" >&2; return 1; }
  done
  .venv/bin/abi3audit --strict dist/*abi3*.whl
}

# The toolchain of `make wheel` holds a whole glibc 2.28, on which Python and the command can run.
check_oldest_glibc() {
  local libraries=$root/.venv-toolchain/x86_64-conda-linux-gnu/sysroot/lib64 bin=$scratch/glibc/bin
  .venv-python3.12/bin/python -m venv --copies "$scratch/glibc"
  "$bin/python" "${pip[@]}" --no-index --find-links dist tensorkeep
  .venv/bin/patchelf --set-interpreter "$libraries/ld-2.28.so" "$bin"/{python,tensorkeep}
  local old=(env "LD_LIBRARY_PATH=$libraries:$root/.venv-toolchain/lib" "$bin/python")
  "${old[@]}" -c 'import platform; assert platform.libc_ver() == ("glibc", "2.28")'
  smoke "${old[@]}"
}

check_sdist() {
  .venv/bin/python -m build --sdist --no-isolation --outdir "$scratch" >/dev/null
  install_and_run sdist "$scratch"/tensorkeep-*.tar.gz
}

check_git() { install_and_run git "git+file://$root"; }

check_missing_library() {
  ! cmake -S . -B "$scratch/missing" -DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON >"$scratch/log" 2>&1 || return 1
  for words in 'not found: fmt' apt-get conda-forge brew; do grep -q "$words" "$scratch/log"; done
}

check_oldest_torch() {
  local python=.venv-oldest/bin/python version
  version=$(.venv/bin/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
  conda_environment .venv-oldest "python=$version" pip 'pytorch-cpu=2.4' numpy cloudpickle hypothesis \
    pytest safetensors
  $python "${pip[@]}" --force-reinstall --no-deps --no-index --find-links dist tensorkeep
  smoke "$root/$python"
  # The cases that are left out cannot be made with this torch, or need other packages.
  local newer='uint16 or uint32 or uint64 or jagged or hook or crcs or compute_offsets or outside_its_memory or extension'
  local others='hf_ or peft or lightning or state_dict_tied or every_protocol_and_container or ranks or an_upload'
  $python -m pytest -q -k "not ($newer or (zoo and buffer) or $others)" \
    tests/python/formats/test_{damage,properties,reading,saving,zoo}.py \
    tests/python/model/test_{checkpoint,modules}.py tests/python/trust/test_trust.py \
    tests/python/folders/test_dcp.py
}

[ $# -gt 0 ] || set -- wheels oldest_glibc sdist git missing_library oldest_torch
for check; do
  "check_$check"
  echo "$check: passed"
done
