#!/bin/bash
# Installs what the tests' cluster needs, if anything is missing. It starts no service, now or at boot.
set -euo pipefail
PATH=$PATH:/usr/sbin

missing=()
services=()
for pair in munged:munge slurmctld:slurmctld slurmd:slurmd sbatch:slurm-client bindfs:bindfs ip:iproute2 nft:nftables; do
    if ! command -v "${pair%:*}" >/dev/null; then
        missing+=("${pair#*:}")
        case ${pair#*:} in munge | slurmctld | slurmd) services+=("${pair#*:}") ;; esac
    fi
done
test ${#missing[@]} != 0 || exit 0

# Debian starts a package's service unless this file forbids it. One that the machine has is left to decide.
policy=/usr/sbin/policy-rc.d
if ! test -e $policy; then
    trap 'rm $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
if test ${#services[@]} != 0 && command -v systemctl >/dev/null; then
    systemctl --quiet disable "${services[@]}"
fi
