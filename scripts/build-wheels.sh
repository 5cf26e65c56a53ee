#!/usr/bin/env bash
# Builds the wheels in dist/: one for Python 3.11, and one for the stable ABI of 3.12 and later.
# conda-forge has a current compiler that links against glibc 2.28, so no container is needed.
set -euo pipefail
. scripts/conda.sh

conda_environment .venv-toolchain gxx_linux-64=14 sysroot_linux-64=2.28 \
  cli11 fmt isa-l nlohmann_json zlib zstd
toolchain=$PWD/.venv-toolchain
export CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++
# The C++ library of those systems is too old, so ours is linked in, and hidden from torch's.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL -Wl,-rpath-link,$toolchain/lib"
export CMAKE_ARGS="-DCMAKE_PREFIX_PATH=$toolchain -DTENSORKEEP_HEADER_ONLY_FMT=ON"

# These two are Debian 12's. conda-forge's Highway needs a newer libgcc than those systems have, and
# its xxHash does not choose the widest vectors at run time.
mkdir -p build/portable-include
ln -sfn /usr/include/{hwy,xxhash.h,xxh_x86dispatch.h} build/portable-include/
for library in hwy xxhash; do
  CMAKE_ARGS+=" -DTENSORKEEP_${library}_INCLUDE_DIR=$PWD/build/portable-include"
  CMAKE_ARGS+=" -DTENSORKEEP_${library}_LIBRARY=/usr/lib/x86_64-linux-gnu/lib$library.so"
done

# Both Pythons use the same build tools, or else the second would compile the core again.
tools=$PWD/build/portable-tools
.venv/bin/python -m pip --disable-pip-version-check --quiet install --upgrade --target "$tools" \
  --constraint requirements/base.txt nanobind scikit-build-core

rm -rf build/portable/dist dist/*.whl
for version in 3.11 3.12; do
  conda_environment ".venv-python$version" "python=$version" pip
  PYTHONPATH=$tools ".venv-python$version/bin/python" -m pip --disable-pip-version-check --quiet \
    wheel . --no-deps --no-build-isolation \
    --wheel-dir build/portable/dist --config-settings=build-dir=build/portable
done

# The build has bundled the libraries, so this only checks the wheels, and tags them.
for wheel in build/portable/dist/*.whl; do
  .venv/bin/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
    --exclude={libtensorkeep-\*,lib{hwy,isal,xxhash,z,zstd}.so.\*} --wheel-dir dist "$wheel"
done
