#!/usr/bin/env bash
# Usage: install-torch.sh PYTHON. Prefers the CPU build, which is several GB smaller. An environment
# that has torch already, such as a CUDA build, keeps it.
set -euo pipefail
version=2.13.0
install=("$1" -m pip --disable-pip-version-check --quiet install)

"$1" -c 'import importlib.util as u, sys; sys.exit(u.find_spec("torch") is None)' ||
  "${install[@]}" "torch==$version+cpu" 2>/dev/null ||
  "${install[@]}" --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$version" ||
  "${install[@]}" "torch==$version"
