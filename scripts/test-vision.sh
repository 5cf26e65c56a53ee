#!/usr/bin/env bash
# Runs the zoo's torchvision and timm cases. PyPI's torchvision does not import beside torch's CPU
# build, so they get an environment of their own, from conda-forge.
set -euo pipefail
. scripts/conda.sh

python_version=$(.venv/bin/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
conda_environment .venv-vision "python=$python_version" pip pytorch-cpu torchvision timm pytest || exit 0
.venv-vision/bin/python -m pip --disable-pip-version-check --quiet install \
  --root-user-action=ignore --force-reinstall --no-deps --no-index build/dist/*.whl
.venv-vision/bin/python -m pytest -q tests/python/formats/test_zoo.py -k 'torchvision or timm'
