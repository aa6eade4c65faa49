#!/bin/sh
# Installs the programs that the tests start: SeaweedFS, as a real S3 server.
set -eu
cd "$(dirname "$0")/.."

if [ -x .tools/seaweedfs/bin/weed ] || command -v weed >/dev/null; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "The tests need SeaweedFS. Put its weed on PATH, or install micromamba to fetch it." >&2
    exit 1
fi
micromamba create --quiet --yes --prefix "$PWD/.tools/seaweedfs" \
    --override-channels --channel conda-forge 'seaweedfs>=4.18'
