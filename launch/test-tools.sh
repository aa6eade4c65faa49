#!/bin/sh
# Installs the programs that the tests start. Debian's need root; without it, they are only named.
set -eu
cd "$(dirname "$0")/.."

packages=
command -v chromium >/dev/null || command -v chromium-browser >/dev/null || packages="chromium"
command -v shellcheck >/dev/null || packages="$packages shellcheck"
command -v systemd-analyze >/dev/null || packages="$packages systemd"
promtool=yes
command -v promtool >/dev/null || [ -x .tools/prometheus/usr/bin/promtool ] || promtool=

if [ -n "$packages" ] || [ -z "$promtool" ]; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The tests need more programs. On Debian: sudo apt-get install $packages prometheus" >&2
        exit 1
    fi
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null
fi
if [ -z "$promtool" ]; then
    # Only unpacked, since installing the package would start a server.
    mkdir -p .tools/prometheus
    (cd .tools/prometheus && apt-get download -qq prometheus && dpkg-deb -x ./*.deb . && rm ./*.deb)
fi

if [ -x .tools/seaweedfs/bin/weed ] || command -v weed >/dev/null; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "The tests need SeaweedFS. Put its weed on PATH, or install micromamba to fetch it." >&2
    exit 1
fi
micromamba create --quiet --yes --prefix "$PWD/.tools/seaweedfs" \
    --override-channels --channel conda-forge 'seaweedfs>=4.18'
