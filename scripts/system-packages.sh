#!/usr/bin/env bash
# Installs the compiler and libraries that the build needs, and any packages that are given, where
# apt is the package manager. Elsewhere, CMake says what is missing.
set -euo pipefail
command -v dpkg-query >/dev/null || exit 0

packages=(g++ libcli11-dev libfmt-dev libhwy-dev libisal-dev libxxhash-dev libzstd-dev
  nlohmann-json3-dev zlib1g-dev "$@")
if ! python3 -c 'import ensurepip, os, sysconfig as s; os.stat(s.get_path("include") + "/Python.h")' 2>/dev/null; then
  packages+=(python3-dev python3-venv)
fi

missing=()
for package in "${packages[@]}"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

echo "Installing ${missing[*]}"
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
