#!/usr/bin/env bash
# Builds the library, the command and their tests for aarch64 with Clang and libc++, and runs them
# under qemu. Debian's packages for aarch64 are unpacked in the build folder, and not installed.
set -euo pipefail
scripts/system-packages.sh clang-19 lld-19 googletest qemu-user

build=$PWD/build/aarch64
root=$build/root
packages=(libc6 libc6-dev linux-libc-dev libgcc-s1 libgcc-12-dev libstdc++6 libc++-19-dev libc++1-19
  libc++abi-19-dev libc++abi1-19 libunwind-19 libunwind-19-dev libcli11-dev libfmt-dev libfmt9
  libhwy-dev libhwy1 libisal-dev libisal2 libxxhash-dev libxxhash0 libzstd-dev libzstd1
  nlohmann-json3-dev zlib1g zlib1g-dev)

unpack_packages() {
  mkdir -p "$build/apt/lists/partial" "$root"
  cd "$build/apt"
  touch status
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$PWD" -o Dir::State="$PWD"
    -o Dir::State::status="$PWD/status")
  "${apt[@]}" update
  "${apt[@]}" download "${packages[@]}"
  for package in *.deb; do dpkg-deb --extract "$package" "$root"; done
  find "$root" -type l -lname '/*' -exec sh -c 'ln -sfn "$0$(readlink "$1")" "$1"' "$root" {} \;
  touch "$root/.whole"
}
[ -e "$root/.whole" ] || (unpack_packages)

llvm=$root/usr/lib/llvm-19
cmake -S tests/cpp -B "$build" -G Ninja --log-level=WARNING \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$root" \
  -DCMAKE_{C,CXX}_COMPILER_TARGET=aarch64-linux-gnu \
  -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 \
  -DCMAKE_CXX_FLAGS="-O1 -stdlib++-isystem $llvm/include/c++/v1" \
  -DCMAKE_EXE_LINKER_FLAGS="-fuse-ld=lld-19 -stdlib=libc++ -L$llvm/lib" \
  -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY,PACKAGE}=ONLY \
  -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;$root" \
  -DGOOGLETEST_SOURCE=/usr/src/googletest -DTENSORKEEP_COMMAND=ON -DTENSORKEEP_HEADER_ONLY_FMT=ON
cmake --build "$build" -- -k 0
ctest --test-dir "$build" --parallel 2 --output-on-failure
