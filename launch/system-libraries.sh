#!/bin/sh
# Installs the shared libraries that Mooncake loads, if it can do so without a password.
# Without them everything else works, and a CPU deployment uses NIXL.
PATH="$PATH:/sbin:/usr/sbin"
packages="libibverbs1 librdmacm1 libnuma1 libcurl4 numactl"

complete=yes
for library in libibverbs.so.1 librdmacm.so.1 libnuma.so.1 libcurl.so.4; do
    ldconfig -p | grep -qF "$library" || complete=no
done
[ $complete = yes ] && command -v numactl >/dev/null && exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    # shellcheck disable=SC2086
    apt-get update -qq && apt-get install -y -qq $packages && exit 0
fi
echo "Mooncake needs system libraries. On Debian or Ubuntu: sudo apt-get install $packages" >&2
